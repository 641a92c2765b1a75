"""Learn a world model, plan in it, and show with evidence which planner setting to use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from foreplan.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # On first use, so that the command line can answer without importing PyTorch.
    if name == "__all__" or not name.startswith("_"):
        api = importlib.import_module("foreplan.api")
        if name == "__all__" or name in api.__all__:
            return getattr(api, name)
    raise AttributeError(f"module 'foreplan' has no attribute {name!r}")
