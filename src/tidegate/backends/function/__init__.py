"""A Python function, or rows that Python holds, as a source."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from tidegate.errors import LoadError
from tidegate.interfaces.backend import Backend, Capabilities, Endpoint
from tidegate.interfaces.source import Access, Source
from tidegate.options.definitions import RunOptions


def connect(endpoint: Endpoint, access: Access, options: RunOptions) -> Source:
    from tidegate.backends.function.source import Function

    assert endpoint.function
    return Function(endpoint.function)


FUNCTION = Backend(
    name="function",
    title="A function",
    connect=connect,
    capabilities=Capabilities(
        is_source=True, reads_ahead=True, survives_errors=True, job_databases=("write",)
    ),
)
BACKENDS = (FUNCTION,)


def endpoint_of(function: Callable[..., Any]) -> Endpoint:
    name = getattr(function, "__name__", "function")
    return Endpoint(FUNCTION, name, only_table=name, function=function)


def holds_rows(source: object) -> bool:
    """Tell whether `source` is Arrow data, or a list or iterator of rows."""
    if hasattr(source, "__arrow_c_stream__"):
        return True
    return isinstance(source, Iterable) and not isinstance(source, str | bytes | Mapping)


def endpoint_of_rows(rows: object) -> Endpoint:
    was_read = False
    # An Arrow stream with no length, unlike a table, may end with its first reading too.
    is_stream = hasattr(rows, "__arrow_c_stream__") and not isinstance(rows, Sized)
    is_one_shot = is_stream or isinstance(rows, Iterator)

    def give_rows() -> object:
        nonlocal was_read
        # A second reading would give no rows, and so delete those of the target.
        if was_read and is_one_shot:
            raise LoadError(
                "The rows are needed a second time, but a stream or iterator can be read only once."
                " Pass a list, an Arrow table or a function.",
                "source_failed",
            )
        was_read = True
        return rows

    return Endpoint(FUNCTION, "<rows>", only_table="<rows>", function=give_rows)
