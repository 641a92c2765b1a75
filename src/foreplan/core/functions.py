"""A user's function as a setting: stored as `module:name`, and imported from their Python path."""

import hashlib
import importlib.util
import pkgutil
import re
import sys
import uuid
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from logging import Logger
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator
from torch import Tensor

from foreplan.core.errors import SettingsError

_NAME = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")
IN_SCRIPT = "in_script"
_PLAIN = Number | str | bytes | range | PurePath | Enum | type | ModuleType | Logger | None
_known_here: dict[str, Callable[..., Any]] = {}


def _as_name(value: Any) -> str:
    name = f"{value.__module__}:{getattr(value, '__qualname__', '')}" if callable(value) else value
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name.startswith("__main__:"):
        raise SettingsError(
            f"a run stores a function by name, and could not find {name!r} again; define it at "
            "the top level of a module other than your script, and give it or its module:name"
        )
    return name


FunctionName = Annotated[str, BeforeValidator(_as_name)]


def name_here(value: Any) -> str:
    """The name of a function that others can import; else one that only this process knows."""
    if isinstance(value, str):
        return value
    if name := _importable_name(value):
        return name
    # The same code with the same captured values has the same name, so that a script can resume.
    is_code = isinstance(value, FunctionType | MethodType | partial | type)
    identity = _essence(value, {}) if is_code else uuid.uuid4()
    name = f"{IN_SCRIPT}:f{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}"
    _known_here[name] = value
    return name


def _importable_name(value: Any) -> str | None:
    name = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '')}"
    return name if _NAME.fullmatch(name) and not name.startswith("__main__:") else None


def _essence(value: Any, met: dict[int, int]) -> Any:
    """What a value holds, less its place in memory and in a file. `met` numbers those seen."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray):  # whose text leaves out the middle
        return value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, FunctionType) and (name := _importable_name(value)):
        return name
    if not isinstance(value, tuple):
        if id(value) in met:
            return met[id(value)]
        met[id(value)] = len(met)
    return [_essence(part, met) for part in _parts(value)]


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, FunctionType):
        used = [value.__globals__.get(each) for each in value.__code__.co_names]
        plain = [each for each in used if isinstance(each, int | float | str | tuple | list | dict)]
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, value.__defaults__, *captured, *plain
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, *value.co_consts
    if isinstance(value, partial):
        return value.func, *value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, dict):
        return *value, *value.values()
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    # The text of what cannot be looked into may hold its address. No script then resumes.
    return type(value), vars(value) if hasattr(value, "__dict__") else repr(value)


def find_function(name: str) -> Callable[..., Any]:
    if name.startswith(f"{IN_SCRIPT}:"):
        if name not in _known_here:
            raise SettingsError(
                "this run was given a function from a script or notebook, which only that process "
                "knows. Use one worker there; elsewhere pass the environment again, as "
                "fp.load(path, env=function), or define the function in a module of its own"
            )
        return _known_here[name]
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingsError(f"cannot import {name}: {error}; put it on your Python path") from None
    return function


def source_digest(name: str) -> str:
    """Changes when the module of `module:name` is edited, so that old results are not reused."""
    module = name.partition(":")[0]
    if module == IN_SCRIPT:
        file = getattr(sys.modules["__main__"], "__file__", None)
    else:
        try:
            file = getattr(importlib.util.find_spec(module), "origin", None)
        except (ImportError, ValueError):
            file = None
    path = Path(file or "")
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""
