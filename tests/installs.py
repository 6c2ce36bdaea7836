"""Each extra alone, installed each way, does its main job.

Too slow for the suite: `.ci/installs` runs it.
"""

import json
import shlex
from pathlib import Path

import openpyxl
import pytest
from uv import find_uv_bin

from tests.backends.mongodb.conftest import mongo, mongo_server  # noqa: F401
from tests.integrations.test_airflow import Airflow
from tests.support.compare import assert_same
from tests.support.environments import ROOT
from tests.support.installed import build, install, run
from tests.support.kafka import Topic
from tests.support.schema_registry import record, registry  # noqa: F401


def sync(programs, *arguments):
    """The number of rows inserted."""
    printed = run(programs / "tidegate", "sync", *arguments, "--verify", "--json")
    [table] = json.JSONDecoder().raw_decode(printed)[0]["tables"]
    return table["inserted"]


def keep_current(programs, orders, target, *options):
    arguments = (orders, target, "-t", "orders", "--cursor", "updated_at", *options)
    assert sync(programs, *arguments) == 300
    orders.run(
        "INSERT INTO orders (amount) VALUES (1); UPDATE orders"
        " SET amount = 0, updated_at = now() WHERE id = 1"
    )
    assert sync(programs, *arguments) == 1
    assert_same(orders, target, "orders")


def core(programs, fixture):
    orders, duck = fixture("orders"), fixture("duck")
    keep_current(programs, orders, duck)
    assert (
        sync(programs, duck, fixture("pg_target"), "-t", "orders", "--cursor", "updated_at") == 301
    )
    assert "orders" in run(programs / "python", "-m", "tidegate", "status", duck)
    run(programs / "tidegate", "report", duck, "--output", "report.html")
    assert "<style>" in Path("report.html").read_text()
    assert "backfill" in run(programs / "tidegate", "completion", "bash")


def mysql(programs, fixture):
    keep_current(programs, fixture("orders"), fixture("mariadb"))
    assert sync(programs, fixture("mariadb"), fixture("duck"), "-t", "orders") == 301
    assert_same(fixture("orders"), fixture("duck"), "orders")


def kafka(programs, fixture):
    topic, duck = Topic(), fixture("duck")
    for id in range(2):
        topic.send({"id": id}, {"n": id})
        assert sync(programs, topic.url, duck, "-t", topic.name, "--key", "id") == 1
    assert duck.rows(f"SELECT id, n FROM {topic.name} ORDER BY id") == [(0, 0), (1, 1)]


def delta(programs, fixture):
    keep_current(programs, fixture("orders"), fixture("lake"))


def iceberg(programs, fixture):
    keep_current(programs, fixture("orders"), fixture("iceberg"))


def clickhouse(programs, fixture):
    keep_current(programs, fixture("orders"), fixture("clickhouse"))
    assert sync(programs, fixture("orders"), f"chdb://{Path.cwd()}/embedded") == 301


def sqlalchemy(programs, fixture):
    orders = fixture("orders")
    assert sync(programs, f"sqlalchemy+{orders.url}".replace(":", "+psycopg:", 1), "copy.db") == 300


def mongodb(programs, fixture):
    source = fixture("mongo")
    source.db.items.insert_many([{"_id": 1, "n": 1}, {"_id": 2, "n": 2}])
    assert sync(programs, source, "copy.duckdb", "-t", "items") == 2


def avro(programs, fixture):
    topic = Topic()
    schemas = fixture("registry")
    encode = schemas.avro(record(id="long"))
    topic.send(None, encode({"id": 1}))
    options = ("-t", topic.name, "--format", "avro", "--schema-registry", schemas.url)
    assert sync(programs, topic.url, "copy.duckdb", *options) == 1


def excel(programs, fixture):
    workbook = openpyxl.Workbook()
    for row in (["id", "name"], [1, "Ada"]):
        workbook.active.append(row)
    workbook.save("people.xlsx")
    assert sync(programs, "people.xlsx", "copy.duckdb") == 1


def spark(programs, fixture):
    keep_current(
        programs,
        fixture("orders"),
        fixture("pg_target"),
        "--engine",
        "local[2]",
        "--range-rows",
        "75",
    )


def airflow(programs, fixture):
    orders, duck = fixture("orders"), fixture("duck")
    runner = Airflow(programs, Path.cwd())
    runner.dags.mkdir()
    runner.connection("shop", orders.url)
    runner.connection("copy", {"conn_type": "duckdb", "host": duck.url})
    with runner.process, runner.answers:
        ran = runner.run(
            runner.dag(
                'SyncOperator(task_id="load", source="shop", target="copy", tables="orders")'
            )
        )
    assert ran.states == {"load": "success"}
    assert_same(orders, duck, "orders")


JOBS = (
    core,
    mysql,
    kafka,
    delta,
    iceberg,
    clickhouse,
    sqlalchemy,
    mongodb,
    avro,
    excel,
    spark,
    airflow,
)

# For each extra, arguments of Python that stop for the lack of it, their exit code, and a module
# that it brings.
LACKS = {
    "mysql": (
        ["-m", "tidegate", "sync", "source.db", "mysql://app@127.0.0.1:{port}/shop"],
        2,
        "pymysql",
    ),
    "kafka": (
        ["-m", "tidegate", "sync", "kafka://127.0.0.1:{port}", "copy.db", "-t", "t"],
        2,
        "confluent_kafka",
    ),
    "delta": (["-m", "tidegate", "sync", "source.db", "delta://{here}/lake"], 2, "deltalake"),
    "spark": (
        ["-m", "tidegate", "sync", "{pg}", "delta://{here}/lake", "--engine", "local[1]"],
        2,
        "pyspark",
    ),
    "airflow": (["-c", "import tidegate.airflow"], 1, "airflow"),
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build(tmp_path_factory.mktemp("dist"))[1]


@pytest.mark.parametrize("job", JOBS)
def test_from_a_git_url_with_the_newest_dependencies(job, tmp_path, request):
    name = "tidegate" if job is core else f"tidegate[{job.__name__}]"
    job(install(tmp_path / "venv", f"{name} @ git+{ROOT.as_uri()}"), request.getfixturevalue)


@pytest.mark.parametrize("job", JOBS)
def test_from_a_wheel_with_the_oldest_dependencies(job, wheel, tmp_path, request):
    extra = () if job is core else ("--extra", job.__name__)
    oldest = ("--resolution", "lowest-direct", "-r", ROOT / "pyproject.toml", *extra)
    job(install(tmp_path / "venv", wheel, *oldest), request.getfixturevalue)


@pytest.mark.parametrize(
    ("extra", "installer"), [*((extra, "uv") for extra in LACKS), ("mysql", "pip")]
)
def test_the_command_that_a_missing_extra_gives_installs_it(
    extra, installer, wheel, orders, lite_source, server
):
    lite_source.run("CREATE TABLE t (id INTEGER PRIMARY KEY)")
    python = (
        install(Path("venv").absolute(), wheel, *(["pip"] if installer == "pip" else [])) / "python"
    )
    arguments, code, module = LACKS[extra]
    said = run(
        python,
        *(one.format(pg=orders, port=server.port, here=Path.cwd()) for one in arguments),
        code=code,
    )
    program, *advised = shlex.split(said.rpartition("Anywhere, run: ")[2].splitlines()[0])
    assert program == ("uv" if installer == "uv" else str(python))
    run(find_uv_bin() if installer == "uv" else program, *advised)
    run(python, "-c", f"import importlib.util; assert importlib.util.find_spec({module!r})")
