"""A user's transform, in SQL or Python, which runs between fetch and load."""

from __future__ import annotations

import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tidegate.errors import UsageError

NONE = "none"  # states that there is to be no transform
_REFERENCE = re.compile(r"([A-Za-z_][\w.]*):([A-Za-z_][\w.<>]*)")


@dataclass(frozen=True)
class Transform:
    sql: str | None
    function: Callable[[Any], Any] | None
    fingerprint: str  # differs whenever the transform may give other rows


def is_python(written: object) -> bool:
    return callable(written) or bool(_REFERENCE.fullmatch(str(written)))


def name_of(function: Callable[..., Any]) -> str:
    own = function if hasattr(function, "__qualname__") else type(function)
    return f"{own.__module__}:{own.__qualname__}"


def fingerprint(*parts: object) -> str:
    from hashlib import sha256

    return sha256(repr(parts).encode()).hexdigest()[:32]


def load_transform(written: str | Callable[[Any], Any] | None, folder: str) -> Transform | None:
    """A `module:function` is looked for in `folder` first."""
    if written is None or written == NONE:
        return None
    if isinstance(written, str) and not is_python(written):
        sql = written.strip().rstrip(";")
        return Transform(sql, None, fingerprint(sql))
    function = _imported(written, folder) if isinstance(written, str) else written
    return Transform(None, function, fingerprint(name_of(function), *_definition(function)))


def _imported(reference: str, folder: str) -> Callable[[Any], Any]:
    module, _, path = reference.partition(":")
    sys.path.insert(0, os.path.abspath(folder))
    try:
        importlib.invalidate_caches()
        found: Any = importlib.import_module(module)
        for name in path.split("."):
            found = getattr(found, name)
    except Exception as error:
        raise UsageError(
            f"--transform: cannot load {reference}: {type(error).__name__}: {error}.", "bad_transform"
        ) from error
    finally:
        sys.path.remove(os.path.abspath(folder))
    if not callable(found):
        raise UsageError(f"--transform: {reference} is not a function.", "bad_transform")
    return found  # type: ignore[no-any-return]


def _definition(function: Any) -> list[object]:
    """The function's module as a whole, since it may use anything there, and the plain values bound to it."""
    bound = [*getattr(function, "args", ()), *getattr(function, "keywords", {}).values()]  # of a partial
    function = inspect.unwrap(getattr(function, "func", function))
    bound += [
        *(getattr(function, "__defaults__", None) or ()),
        *(getattr(function, "__kwdefaults__", None) or {}).values(),
    ]
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):
            bound.append(cell.cell_contents)
    if code := getattr(function, "__code__", None):
        bound += [code.co_code, *code.co_consts, *code.co_names]
    with suppress(OSError, TypeError):
        bound.append(inspect.getsource(inspect.getmodule(function) or function))
    return [value for value in bound if isinstance(value, str | bytes | int | float)]
