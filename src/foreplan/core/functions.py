"""A user's function as a setting: stored as `module:name`, and imported from their Python path."""

import hashlib
import importlib.util
import pkgutil
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from foreplan.core.errors import SettingsError

_NAME = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")


def _as_name(value: Any) -> str:
    name = f"{value.__module__}:{getattr(value, '__qualname__', '')}" if callable(value) else value
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name.startswith("__main__:"):
        raise SettingsError(
            f"a run stores a function by name, and could not find {name!r} again; define it at "
            "the top level of a module other than your script, and give it or its module:name"
        )
    return name


FunctionName = Annotated[str, BeforeValidator(_as_name)]


def find_function(name: str) -> Callable[..., Any]:
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingsError(f"cannot import {name}: {error}; put it on your Python path") from None
    return function


def source_digest(name: str) -> str:
    """Changes when the module of `module:name` is edited, so that old results are not reused."""
    try:
        spec = importlib.util.find_spec(name.partition(":")[0])
    except (ImportError, ValueError):
        spec = None
    if spec is None or not spec.has_location:
        return ""
    return hashlib.sha256(Path(str(spec.origin)).read_bytes()).hexdigest()
