"""How each tool is run. A timing is of one whole process."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from benchmarks import environments, orders
from benchmarks.measure import NO_TELEMETRY, BenchmarkError, measure, measure_until
from tests.support.command import cli
from tests.support.host import LOOPBACK
from tests.support.programs import postgres_bin

DLT_JOB = Path(__file__).with_name("dlt_job.py")
DLT_MONGODB_JOB = Path(__file__).with_name("dlt_mongodb_job.py")
DLT_RESIDENT = Path(__file__).with_name("dlt_resident.py")
DEBEZIUM_JOB = Path(__file__).with_name("debezium_job.py")
SCANNER_JOB = Path(__file__).with_name("scanner_job.py")
DLT_SCHEMA = "loaded"


def tidegate(command, source, copy, options=(), env=None):
    timing, done = measure(
        [sys.executable, "-m", "tidegate", command, source, copy.database, *options, "--json"],
        copy.folder,
        env,
    )
    tables = json.loads(done.stdout)["tables"]
    reads = [table.get("read") for table in tables]
    audited = sum(table.get("audited", 0) for table in tables)
    return replace(timing, read=None if None in reads else sum(reads), audited=audited)


def killed_sync(source, copy, options, is_time):
    command = [sys.executable, "-m", "tidegate", "sync", source, copy.database, *options]
    return measure_until(command, copy.folder, is_time)


def prepare(source, options):
    cli("prepare", source, *options, "--apply")


def debezium(python, source, slot, count, copy):
    return measure([python, DEBEZIUM_JOB, source, slot, count], copy.folder)[0]


def dlt(python, source, copy, strategy):
    return measure([python, DLT_JOB, source, _for_dlt(copy.database), strategy], copy.folder)[0]


def scanner(source, copy):
    python = environments.prepare_scanner()
    return measure([python, SCANNER_JOB, source, copy.database.path], copy.folder)[0]


def dlt_mongodb(python, source, copy, items):
    return measure([python, DLT_MONGODB_JOB, source, copy.database, items], copy.folder)[0]


@contextmanager
def resident_dlt(python, source, copy, lag):
    """A function that has one dlt process run once more, and returns the rows that it loaded."""
    command = map(str, [python, DLT_RESIDENT, source, _for_dlt(copy.database), lag])
    pipes, log = (
        {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True},
        copy.folder / "dlt.log",
    )

    def run():
        print(file=process.stdin, flush=True)
        if not (answer := process.stdout.readline()):
            raise BenchmarkError(f"dlt stopped:\n{log.read_text()[-4000:]}")
        return int(answer)

    with (
        log.open("w") as errors,
        subprocess.Popen(
            command, cwd=copy.folder, env=os.environ | NO_TELEMETRY, stderr=errors, **pipes
        ) as process,
    ):
        yield run


def _for_dlt(target):
    """It insists on a password, though the server asks for none."""
    return target.as_role("postgres", "unused") if target.kind == "postgres" else target


def reladiff(python, source, copy):
    """Compare the tables, with a thread for each database and core. It must find them equal."""
    columns = source.columns("orders")
    target = copy.database.url
    if copy.database.kind == "duckdb":
        # Reladiff refuses DuckDB's DATE, so there it has less to do than tidegate.
        columns.remove("order_date")
        target = f"duckdb://{copy.database.path}"
    options = ["--key-columns=id", "--assume-unique-key", f"--threads={os.cpu_count()}", "--stats"]
    options += [f"--columns={column}" for column in columns if column != "id"]
    timing, done = measure(
        [python, "-m", "reladiff", source, "orders", target, "orders", *options], copy.folder
    )
    # reladiff exits with 0 after an error too, so only its count shows that it did the work.
    if f"{source.count('orders')} rows unchanged" not in done.stdout.splitlines():
        raise BenchmarkError(f"reladiff did not find the tables equal:\n{done.stdout}{done.stderr}")
    return timing


def psql_read(source, folder, where="true"):
    """The floor for reading: the server sends the rows, and nobody looks at them."""
    copy_out = f"COPY (SELECT * FROM orders WHERE {where}) TO STDOUT (FORMAT binary)"
    return measure([*_psql(source, copy_out), "--output", "/dev/null"], folder)[0]


def mariadb_read(server, source, folder):
    """The same floor for MariaDB: its client prints the rows to nowhere."""
    client = [
        "mariadb",
        "--no-defaults",
        "--quick",
        "--batch",
        "--raw",
        "--user=root",
        f"--host={LOOPBACK}",
    ]
    client += [f"--port={server.port}", "--execute=SELECT * FROM orders", source.name]
    return measure(["sh", "-c", f"exec {shlex.join(client)} > /dev/null"], folder)[0]


def mariadb_decode(server, first_file, folder):
    """The floor for the binlog: MariaDB's own tool fetches it, and prints its rows to nowhere."""
    client = ["mariadb-binlog", "--no-defaults", "--read-from-remote-server", "--user=root"]
    client += [f"--host={LOOPBACK}", f"--port={server.port}", "--to-last-log"]
    client += ["--verbose", "--base64-output=decode-rows", first_file]
    return measure(["sh", "-c", f"exec {shlex.join(client)} > /dev/null"], folder)[0]


def psql_decode(source, slot, copy):
    """The floor for the log: the server decodes it, and sends only a count."""
    options = "'proto_version', '1', 'publication_names', 'tidegate'"
    count = (
        f"SELECT count(*) FROM pg_logical_slot_peek_binary_changes('{slot}', NULL, NULL, {options})"
    )
    return measure(_psql(source, count), copy.folder)[0]


def psql_pipe(source, copy):
    """The floor for a first load into PostgreSQL: `psql | psql`, and then the key."""
    reader = _psql(source, "COPY orders TO STDOUT (FORMAT binary)")
    writer = _psql(
        copy.database,
        orders.CREATE,
        "COPY orders FROM STDIN (FORMAT binary)",
        "ALTER TABLE orders ADD PRIMARY KEY (id)",
    )
    return measure(
        ["sh", "-c", f"{shlex.join(reader)} | {shlex.join(writer)} --single-transaction"],
        copy.folder,
    )[0]


def psql_upsert(source, where, copy):
    """`psql | psql` of the changed rows into a stage, and one upsert, in one transaction."""
    names = [name for name in source.columns("orders") if name != "id"]
    assignments = ", ".join(f"{name} = excluded.{name}" for name in names)
    reader = _psql(source, f"COPY (SELECT * FROM orders WHERE {where}) TO STDOUT (FORMAT binary)")
    writer = _psql(
        copy.database,
        "CREATE TEMPORARY TABLE stage (LIKE orders)",
        "COPY stage FROM STDIN (FORMAT binary)",
        f"INSERT INTO orders SELECT * FROM stage ON CONFLICT (id) DO UPDATE SET {assignments}",
    )
    return measure(
        ["sh", "-c", f"{shlex.join(reader)} | {shlex.join(writer)} --single-transaction"],
        copy.folder,
    )[0]


def dump_pipe(source, copy):
    """The floor for a first load of a whole database: `pg_dump | psql`."""
    reader = [str(postgres_bin() / "pg_dump"), f"--dbname={source}"]
    pipe = f"{shlex.join(reader)} | {shlex.join(_psql(copy.database))} --quiet"
    return measure(["sh", "-c", pipe], copy.folder)[0]


def _psql(database, *statements):
    commands = [f"--command={statement}" for statement in statements]
    return [
        str(postgres_bin() / "psql"),
        "--no-psqlrc",
        "--set=ON_ERROR_STOP=1",
        f"--dbname={database}",
        *commands,
    ]
