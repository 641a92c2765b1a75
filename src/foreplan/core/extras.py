"""Libraries that only some jobs need."""

import importlib.util

from foreplan.core.errors import SettingsError


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if not all(importlib.util.find_spec(name) for name in modules):
        raise SettingsError(
            f"{purpose} needs the {extra} extra: run `pip install 'foreplan[{extra}]'`, or "
            f"`pip install '.[{extra}]'` in foreplan's folder"
        )
