"""Refuse SQL whose result for one row depends on other rows, or on when it runs.

A run sees only the rows that changed, in batches of any size, so such a result would depend on chance.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NoReturn

from tidegate.errors import UsageError
from tidegate.source import Snapshot

_CLOCKS = {"current_timestamp", "current_date", "current_time", "localtime", "localtimestamp"}
_MODIFIERS = {"DISTINCT_MODIFIER": "DISTINCT", "LIMIT_MODIFIER": "LIMIT", "LIMIT_PERCENT_MODIFIER": "LIMIT"}
_CLAUSES = {"group_expressions": "GROUP BY", "having": "HAVING", "qualify": "QUALIFY", "sample": "SAMPLE"}


def refuse(reason: str) -> NoReturn:
    raise UsageError(f"--transform {reason}", "bad_transform")


def across_rows(what: str) -> NoReturn:
    refuse(f"must work row by row, but it aggregates across rows ({what}). Do that in a view on the target.")


def _nodes(tree: Any, skip: str = "") -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
    for name, child in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ():
        if name != skip:
            yield from _nodes(child, skip)


def check(scratch: Snapshot, sql: str) -> None:
    parsed = json.loads(scratch.query(f"SELECT json_serialize_sql({scratch.dialect.text(sql)})")[0][0])
    if parsed["error"] or len(parsed["statements"]) != 1:
        why = parsed.get("error_message", "there are several statements").rstrip(".")
        refuse(f"takes one DuckDB SELECT ... FROM changes, or module:function: {why}.")
    nodes = list(_nodes(parsed["statements"]))
    reads = [node for node in nodes if node.get("type") == "BASE_TABLE" and "changes" in _table_name(node)]
    if not reads:
        refuse("must read the table `changes`, as in SELECT * FROM changes.")
    if len(reads) > 1:
        across_rows("it reads `changes` twice")

    called = {node["function_name"].lower() for node in nodes if "function_name" in node} - {"error"}
    names = ", ".join(map(scratch.dialect.text, called | {""}))
    known = scratch.query(
        "SELECT function_name, bool_or(function_type = 'aggregate'), bool_and(stability <> 'CONSISTENT')"
        f" FROM duckdb_functions() WHERE function_name IN ({names}) GROUP BY 1"
    )
    clocks = {name.lower() for node in nodes for name in node.get("column_names", ())} & _CLOCKS
    for name in sorted(clocks | {name for name, _, varies in known if varies}):
        refuse(f"uses {name}, so it gives another result each time, which verify would call drift. See --stamp.")
    aggregates = {name for name, is_aggregate, _ in known if is_aggregate}
    for node in nodes:
        if node.get("type") == "SELECT_NODE" and any(
            one.get("type") == "BASE_TABLE" for one in _nodes(node["from_table"])
        ):
            _check_select(node, aggregates)


def _table_name(node: dict[str, Any]) -> list[str]:
    return [str(node.get("table_name", "")).lower()]


def _check_select(node: dict[str, Any], aggregates: set[str]) -> None:
    for clause, words in _CLAUSES.items():
        if node.get(clause):
            across_rows(words)
    for modifier in node["modifiers"]:
        if modifier["type"] in _MODIFIERS:
            across_rows(_MODIFIERS[modifier["type"]])
    for part in _nodes(node["select_list"], skip="subquery"):
        if part.get("class") == "WINDOW" or part.get("function_name", "").lower() in aggregates:
            across_rows(part["function_name"].replace("count_star", "count"))
    if node.get("where_clause"):
        refuse("must keep every row and its key, but it has a WHERE. Filter rows with --where.")
