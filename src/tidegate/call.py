"""A command's arguments, as the library and the command line both pass them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

Address = str | os.PathLike[str] | Callable[..., Any]


class Call(NamedTuple):
    source: Address | None
    target: Address | None
    tables: str | Iterable[str] | None
    options: Mapping[str, object]
