"""The command line's grammar and help, built from the definitions in `tidegate.options`."""

from __future__ import annotations

import argparse
import re
from dataclasses import dataclass
from typing import Any, NoReturn

from tidegate import __version__
from tidegate.errors import UsageError, did_you_mean
from tidegate.options import ACCEPTED, flag_of

REPORT_FILE = "tidegate-report.html"

_ADDRESSES = {
    "source": "postgresql://user@host/database, mysql://..., a DuckDB or SQLite file, kafka://host:port, or a file,"
    " folder or glob of CSV, JSON Lines or Parquet, local or s3://",
    "target": "a PostgreSQL or MySQL URL, or a DuckDB or SQLite file; sync creates a missing file",
}
_ANYWHERE = ("--json", "--debug", "--verbose", "-v", "--log-format")  # even before the command
_EXIT_CODES = """exit codes:
  0 done    1 failed, and unchanged    2 wrong usage    3 drift, risk, failed or stale table    75 busy: try again"""


@dataclass(frozen=True)
class Command:
    summary: str
    addresses: tuple[str, ...]
    examples: tuple[str, ...]


COMMANDS = {
    "sync": Command(
        "Load what changed. The first run loads everything.",
        ("source", "target"),
        (
            "postgresql://app@db/shop shop.duckdb",
            "$SRC $DWH -t orders --cursor updated_at",
            "$SRC $DWH -t 'sales.*' --schema bronze --deletes mark --jobs 4",
        ),
    ),
    "plan": Command(
        "Say what sync would do, and why. Writes nothing.",
        ("source", "target"),
        ("$SRC $DWH -t orders --cursor updated_at",),
    ),
    "verify": Command(
        "Compare each loaded table with its source, value by value.",
        ("source", "target"),
        ("$SRC $DWH", "$SRC $DWH -t orders --repair"),
    ),
    "backfill": Command(
        "Load a range again. The watermark stays.",
        ("source", "target"),
        ("$SRC $DWH -t orders --from 2026-03-01 --to 2026-04-01", "$SRC $DWH -t orders --by id --from 100 --to 200"),
    ),
    "status": Command(
        "Show each table's watermark, last success and last failure.",
        ("target",),
        ("$DWH --max-age 2h", "$DWH -t orders --history 50", "$DWH --prometheus"),
    ),
    "report": Command(
        f"Write one HTML page on the tables' freshness, runs and failures ({REPORT_FILE}).",
        ("target",),
        ("$DWH", "$DWH --max-age 2h -o loads.html"),
    ),
    "dbt-sources": Command(
        "Print a dbt sources.yml for the loaded tables, with keys as tests, and freshness.",
        ("target",),
        ("$DWH -o models/sources.yml",),
    ),
    "reset": Command(
        "Set or clear a table's watermark. Touches no data.",
        ("target",),
        ("$DWH -t orders --to 2026-03-01", "$DWH -t orders --forget"),
    ),
    "prepare": Command(
        "Print the SQL that readies a source for a tracker; --apply runs it.",
        ("source",),
        (
            "$SRC -t orders --cursor updated_at",
            "$SRC -t orders --track log --apply",
            "$SRC -t orders --track log --undo --apply",
        ),
    ),
    "doctor": Command(
        "Find what could lose rows or slow a load, each with its fix. Writes nothing.",
        ("source", "target"),
        ("$SRC -t orders --cursor updated_at", "$SRC $DWH"),
    ),
    "init": Command(
        "Write a commented tidegate.yaml from what the source has.",
        ("source", "target"),
        ("postgresql://app@db/shop shop.duckdb", "$SRC $DWH -t 'sales.*' -c sales.yaml"),
    ),
    "json-schema": Command("Print a JSON Schema of tidegate.yaml, for editors.", (), ("",)),
    "demo": Command("See it work, on a small shop that it makes itself.", (), ("", "--keep demo")),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


def _examples(*lines: str) -> str:
    return "examples:\n" + "\n".join(f"  tidegate {line}".rstrip() for line in lines)


def _add_command(commands: argparse._SubParsersAction[_Parser], name: str, command: Command) -> None:
    addresses = ["SOURCE", "[TARGET]"] if name == "doctor" else map(str.upper, command.addresses)
    parser = commands.add_parser(
        name,
        help=command.summary,
        description=command.summary,
        usage=" ".join(["tidegate", name, *addresses, "[options]"]),
        epilog=_examples(*(f"{name} {example}" for example in command.examples)),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.prog = f"tidegate {name}"
    for address in command.addresses:
        parser.add_argument(
            address, metavar=address.upper(), nargs=None if name == "init" else "?", help=_ADDRESSES[address]
        )
    if name == "demo":
        parser.add_argument("--keep", metavar="FOLDER", help="Leave the demo's files in this new folder.")
    elif command.addresses:
        file = "The file to write" if name == "init" else "The pipeline file, which names the endpoints and tables"
        parser.add_argument("-c", "--config", metavar="FILE", help=f"{file} (tidegate.yaml).")
        whose = "source" if name in ("sync", "plan", "prepare", "doctor", "init") else "target"
        help = f"A {whose} table; repeatable. schema.name and wildcards work."
        parser.add_argument("-t", "--table", dest="tables", action="append", metavar="TABLE", help=help)
    if name in ACCEPTED:
        for option, definition in ACCEPTED[name].items():
            metavar, help = definition.metadata["metavar"], definition.metadata["help"].replace("%", "%%")
            if not metavar:
                parser.add_argument(flag_of(option), dest=option, action="store_const", const=True, help=help)
            else:
                default = f" Default: {definition.default}." if definition.default else ""
                action = "append" if "=" in metavar else "store"
                flags = ["-o"] * (option == "output") + [flag_of(option)]
                bare: dict[str, Any] = {"nargs": "?", "const": True} if option == "history" else {}
                parser.add_argument(*flags, dest=option, action=action, metavar=metavar, help=help + default, **bare)
        parser.add_argument("--json", action="store_true", help="Print one JSON object, and nothing else, on stdout.")
    help = "With json, stderr has one JSON object a line, and nothing else. Default: text."
    parser.add_argument("--log-format", choices=("text", "json"), metavar="text|json", help=help)
    parser.add_argument("-v", "--verbose", action="store_true", help="Print each step and its SQL on stderr.")
    parser.add_argument("--debug", action="store_true", help="Show a traceback when something fails.")


def parser(only: str | None = None) -> argparse.ArgumentParser:
    top = _Parser(
        prog="tidegate",
        description="Keep a warehouse copy of operational tables current, moving only what changed and losing no row.",
        epilog=_examples(
            "demo", *(f"{name} {COMMANDS[name].examples[1 if name == 'verify' else 0]}" for name in ("sync", "verify"))
        )
        + f"\n\n{_EXIT_CODES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"tidegate {__version__}")
    commands = top.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for name, command in COMMANDS.items():
        if only in (None, name):
            _add_command(commands, name, command)
    return top


def parse(words: list[str]) -> argparse.Namespace:
    leading = 0
    while words[leading:] and words[leading].partition("=")[0] in _ANYWHERE:
        leading += 2 if words[leading] == "--log-format" else 1
    words = words[leading:] + words[:leading]
    if words and not words[0].startswith("-") and words[0] not in COMMANDS:
        raise UsageError(f'There is no command "{words[0]}".{did_you_mean(words[0], COMMANDS)} See tidegate --help.')
    arguments, unknown = parser(words[0] if words and words[0] in COMMANDS else None).parse_known_args(words)
    if arguments.command == "status" and arguments.target is None and re.search(r"[./]\D", str(arguments.history)):
        arguments.target, arguments.history = arguments.history, True  # as in: status --history TARGET
    for address in COMMANDS[arguments.command].addresses if arguments.command else ():
        # Before Python 3.12, argparse gives up on an optional positional at the first option.
        if getattr(arguments, address) is None and unknown and not unknown[0].startswith("-"):
            setattr(arguments, address, unknown.pop(0))
    if getattr(arguments, "prometheus", None) and arguments.json:
        raise UsageError("--prometheus and --json are two forms of one answer: choose one.", "conflicting_options")
    if unknown:
        flags = [*map(flag_of, ACCEPTED.get(arguments.command, ())), "--table", "--config", *_ANYWHERE]
        hint = (
            did_you_mean(unknown[0].partition("=")[0], flags) if unknown[0].startswith("-") else " Name tables with -t."
        )
        raise UsageError(f'tidegate {arguments.command or ""} does not take "{unknown[0]}".{hint}')
    return arguments
