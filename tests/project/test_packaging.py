"""What is built holds the package and nothing else, and runs with only the dependencies that it
declares.
"""

import shlex
import tarfile
import tomllib
import zipfile

import pytest

import tidegate
from tests.support.environments import ROOT
from tests.support.installed import build, install, run

pytestmark = pytest.mark.xdist_group("packaging")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build(tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="module")
def programs(built, tmp_path_factory):
    return install(
        tmp_path_factory.mktemp("a user") / "venv", built[1], "-c", ROOT / ".ci" / "constraints.txt"
    )


def test_the_wheel_holds_the_whole_package_and_neither_archive_a_stray_file(built):
    with tarfile.open(built[0]) as archive, zipfile.ZipFile(built[1]) as wheel:
        archived = [name.partition("/")[2] for name in archive.getnames()]
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    source = ROOT / "src"
    files = (
        path
        for path in (source / "tidegate").rglob("*")
        if path.suffix in (".py", ".css", ".typed")
    )
    assert packed == {path.relative_to(source).as_posix() for path in files}
    assert "tidegate/py.typed" in packed
    assert [
        name
        for name in archived
        if name.endswith((".pyc", ".duckdb", ".db", ".log")) or ".venv" in name
    ] == []


def test_the_installed_wheel_runs_the_demo(programs):
    assert "zero drift" in run(programs / "tidegate", "demo")
    assert tidegate.__version__ in run(programs / "python", "-m", "tidegate", "--version")


def test_a_missing_extra_gives_a_command_that_needs_no_clone(programs, lite_source, lake):
    lite_source.run("CREATE TABLE t (id INTEGER PRIMARY KEY)")
    said = run(programs / "tidegate", "sync", lite_source, lake, code=2)
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]["delta"]
    advised = shlex.split(said.partition("Anywhere, run: ")[2].splitlines()[0])
    assert advised == ["uv", "pip", "install", "--python", str(programs / "python"), *packages]
