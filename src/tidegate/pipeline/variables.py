"""`${NAME}` and `${NAME:-default}` in the pipeline file. `$${` is a plain `${`."""

from __future__ import annotations

import os
import re

from tidegate.errors import UsageError

_VARIABLE = re.compile(r"\$\$\{|\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}")


def _value(found: re.Match[str]) -> str:
    if found[1] is None:
        return "${"
    value = os.environ.get(found[1])
    if value is None and found[2] is None:
        raise UsageError(f"the variable {found[1]} is not set.", "unset_variable")
    return value or found[2] or ""


def expand(value: object) -> object:
    if isinstance(value, list):
        return [expand(item) for item in value]
    if isinstance(value, dict):
        return {name: expand(item) for name, item in value.items()}
    return _VARIABLE.sub(_value, value) if isinstance(value, str) else value
