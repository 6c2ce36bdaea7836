"""Time tidegate, its peers and psql on the same table and the same server, and check every copy."""

import argparse
import json
import os
import platform
import sys
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

from benchmarks import environments, orders, report
from benchmarks.measure import BenchmarkError
from benchmarks.results import PEERS, SCANNER, UPSERT, summarise
from benchmarks.suites import SUITES
from benchmarks.trial import Setup, Trial
from tests.support.programs import MissingProgram
from tests.support.server import PostgresServer

DATABASES = ("duckdb", "postgres")
TARGETS = (*DATABASES, "delta", "clickhouse", "iceberg")
TOOLS = ("tidegate", "floor", SCANNER, UPSERT, *PEERS)
FEWEST_ROWS = 20_000  # the smallest change is one row in this many
# The trial vacuums and checkpoints between runs, so that neither lands in one tool's time by
# chance.
SERVER_SETTINGS = {
    "fsync": "on",
    "shared_buffers": "1GB",
    "autovacuum": "off",
    "max_wal_size": "8GB",
    "checkpoint_timeout": "1h",
}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "--rows",
        type=int,
        default=orders.STANDARD_ROWS,
        help="rows in the table; changes scale with it (%(default)s)",
    )
    add(
        "--size",
        type=int,
        action="append",
        help="rows of a table in scale; repeatable (--rows, and ten times that)",
    )
    add("--kill", action="store_true", help="in scale, kill each first load halfway and resume it")
    add("--runs", type=int, default=500, help="runs in creep (%(default)s)")
    add("--tables", type=int, default=200, help="tables in many_tables (%(default)s)")
    add("--shards", type=int, default=500, help="shards in shards (%(default)s)")
    add(
        "--repeat",
        type=int,
        default=1,
        help="passes of each suite; the median time is shown (%(default)s)",
    )
    add("--suite", action="append", choices=SUITES, help="repeatable (all)")
    add("--target", action="append", choices=TARGETS, help="repeatable (all)")
    add("--only", action="append", choices=TOOLS, help="time only this tool; repeatable (all)")
    add("--no-peers", action="store_true", help="leave out the peers, for quick tuning")
    add(
        "--peers-python",
        metavar="PATH",
        help="an interpreter that has benchmarks/requirements.txt installed",
    )
    add(
        "--json",
        type=Path,
        metavar="FILE",
        help="also write the results here, for benchmarks.publish",
    )
    arguments = parser.parse_args()
    if arguments.rows < FEWEST_ROWS or min(arguments.repeat, arguments.tables) < 1:
        parser.error(f"--rows must be at least {FEWEST_ROWS}, and --repeat and --tables at least 1")
    arguments.size = tuple(set(arguments.size or (arguments.rows, arguments.rows * 10)))
    if min(arguments.size) < arguments.rows // 10 or arguments.runs < 10:
        parser.error("--size must be at least a tenth of --rows, and --runs at least 10")
    return arguments


def prepare(arguments, suites):
    tools = tuple(
        tool
        for tool in arguments.only or TOOLS
        if not (arguments.no_peers and tool in (*PEERS, SCANNER))
    )
    if "tidegate" in tools:
        environments.prepare_tidegate()
    needs_peers = any(peer in tools for suite in suites.values() for peer in suite.PEERS)
    peers_python = environments.prepare_peers(arguments.peers_python) if needs_peers else None
    targets = tuple(dict.fromkeys(arguments.target or TARGETS))
    return Setup(
        arguments.rows,
        targets,
        tools,
        peers_python,
        arguments.size,
        arguments.runs,
        arguments.tables,
        arguments.shards,
        arguments.kill,
    )


def describe(server, arguments):
    return {
        "rows": arguments.rows,
        "passes": arguments.repeat,
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "postgresql": server.database().value("SHOW server_version").split()[0],
    }


def run_pass(suite, server, template, setup):
    targets = tuple(
        target for target in setup.targets if target in getattr(suite, "TARGETS", DATABASES)
    )
    if not targets:
        return []
    cases = []
    with Trial(server, template, replace(setup, targets=targets)) as trial:
        for case in suite.run(trial):
            print(f"done: {case.name}, into {case.target}", file=sys.stderr)
            cases.append(case)
    return cases


def main():
    arguments = parse_arguments()
    suites = {name: SUITES[name] for name in arguments.suite or SUITES}
    setup = prepare(arguments, suites)
    with PostgresServer(**SERVER_SETTINGS) as server:
        conditions = describe(server, arguments)
        print(", ".join(f"{name}: {value}" for name, value in conditions.items()))
        if setup.rows != orders.STANDARD_ROWS:
            print(f"The goals are set for {orders.STANDARD_ROWS:,} rows.")

        @cache
        def template():
            database = server.new_database()
            orders.create(database, setup.rows)
            return database

        records, left_out = {}, [tool for tool in TOOLS if tool not in setup.tools]
        for name, suite in suites.items():
            began = time.monotonic()
            cases = summarise(
                [run_pass(suite, server, template, setup) for _ in range(arguments.repeat)]
            )
            print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
            if not cases:
                continue
            if name == "scale" and arguments.kill:
                name = "scale, killed"  # it has a table of its own
            records[name] = report.records(cases)
            print(f"\n## {name}\n\n{suite.__doc__}\n\n{report.markdown(records[name])}", flush=True)
            if arguments.json:  # after each suite, so that a later failure does not lose this one
                arguments.json.write_text(
                    json.dumps(conditions | {"left_out": left_out, "suites": records}, indent=2)
                    + "\n"
                )


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, MissingProgram) as error:
        sys.exit(f"benchmark failed: {error}")
