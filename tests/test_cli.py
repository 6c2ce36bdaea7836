"""The command as a process: its output, its exit codes, and what it says about bad input."""

import os
import pty
import re
import subprocess
from contextlib import closing, suppress

import pytest

import tidegate
from tests.items import make_items
from tests.support.command import COMMAND, cli, sync
from tests.support.host import LOOPBACK, free_port
from tidegate.cli.arguments import COMMANDS, parse

SECRET = "s3cr3t-word"


@pytest.fixture
def shop(lite_source):
    return make_items(lite_source)


def test_version_and_help():
    assert cli("--version").stdout == f"tidegate {tidegate.__version__}\n"
    assert all(name in cli("--help").stdout for name in ("sync", "exit codes"))
    assert "usage" in cli(code=2).output


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_examples_that_parse(name, capsys):
    with pytest.raises(SystemExit):
        parse([name, "--help"])
    examples = capsys.readouterr().out.partition("examples:\n")[2].splitlines()
    assert {parse(line.split()[1:]).command for line in examples} == {name}


def test_json_is_all_of_stdout_and_warnings_go_to_stderr(shop, lite):
    done = cli("sync", shop, lite, "--cursor", "updated_at", "--json", "--verbose")
    assert (done.json["status"], done.json["error"]) == ("ok", None)
    expected = {"table": "items", "status": "ok", "track": "cursor", "mode": "merge", "load": "full", "read": 40}
    expected |= {"inserted": 40, "updated": 0, "deleted": 0, "schema_changes": [], "error": None, "error_code": None}
    assert expected.items() <= done.table.items()
    assert done.table["watermark"] == "2020-02-10T00:00:00"
    assert f"warning: items: {done.table['warnings'][0]['message']}" in done.stderr and "CREATE TABLE" in done.stderr


def test_people_get_a_short_table_and_no_control_codes_in_a_pipe(shop, lite):
    done = cli("sync", shop, lite)
    assert done.stdout.splitlines()[1].split()[:6] == ["items", "ok", "checksum", "full", "40", "40"]
    assert done.stderr == ""


@pytest.mark.parametrize("words", ["", "snyc a.db b.db", "sync a.db", "sync a.db b.db --curser x", "status a.db"])
def test_wrong_usage_is_json_too(words, tmp_path):
    done = cli(*words.split(), "--json", code=2)
    assert done.json["status"] == "failed" and done.json["error"] in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_drift_exits_3_until_it_is_repaired(shop, lite):
    sync(shop, lite)
    lite.run("UPDATE items SET qty = 0 WHERE id = 7")
    told = cli("verify", shop, lite, code=3).stdout
    assert all(part in told for part in ("drift", "id=7", "qty", "--repair"))
    cli("sync", shop, lite, "--verify", code=3)
    assert cli("verify", shop, lite, "--repair", "--json").table["status"] == "repaired"


def test_a_failure_beats_drift_and_status_then_exits_3(shop, lite):
    make_items(shop, table="other")
    tidegate.sync(shop.url, lite.url)
    lite.run("UPDATE items SET qty = 0 WHERE id = 7")
    shop.run("DELETE FROM other")
    done = cli("sync", shop, lite, "--verify", "--max-deletes", "5", "--json", code=1)
    assert (done.tables["items"]["verify"]["status"], done.tables["other"]["status"]) == ("drift", "failed")
    assert "--max-deletes" in cli("status", lite, code=3).stderr


def test_a_held_table_exits_75_which_beats_drift_but_not_a_failure(shop, pg_target):
    make_items(shop, table="other")
    tidegate.sync(shop.url, pg_target.url)
    pg_target.run("UPDATE items SET qty = 0 WHERE id = 7")
    with pg_target.transaction() as holder:
        holder.execute("LOCK TABLE other")
        url = f"{pg_target}"
        cli("sync", shop, url, "--verify", "--retries", "0", code=75)
        cli("sync", shop, url, "-t", "other", "-t", "nosuch", "--retries", "0", code=1)


def test_a_file_that_another_process_holds_exits_75(shop, duck):
    with closing(duck.connect()):
        assert cli("sync", shop, duck, "--retries", "0", "--json", code=75).json["status"] == "failed"


BAD_INPUT = {
    "port": ("postgresql://app:{secret}@{nowhere}/shop", 1, "{port}"),
    "password": ("{wrong_password}", 1, "password"),
    "password in the query": ("postgresql://app@{nowhere}/shop?password={secret}", 1, "{port}"),
    "scheme": ("postgress://app:{secret}@{nowhere}/shop", 2, "postgresql://"),
    "no scheme": ("app:{secret}@{nowhere}/shop", 2, "postgresql://"),
    "database": ("{pg}_not", 1, "_not"),
    "file": ("shop.db", 2, "shop.db"),
    "table": ("{pg} -t itmes", 2, 'Did you mean "items"'),
    "column": ("{pg} --cursor updatd_at", 2, 'Did you mean "updated_at"'),
    "cursor type": ("{pg} --cursor code", 2, "timestamp"),
    "privilege": ("{stranger}", 1, "SELECT"),
    "options": ("{pg} --mode append --deletes apply", 2, "--deletes apply"),
    "stray address": ("{pg} postgresql://app:{secret}@{nowhere}/shop", 2, "-t"),
}


@pytest.mark.parametrize("case", BAD_INPUT)
def test_bad_input_gets_one_message_with_the_fix_and_changes_nothing(server, pg, tmp_path, case):
    stranger, port = pg.reader_url(), free_port()
    make_items(pg, 1)
    values = {"pg": pg, "secret": SECRET, "nowhere": f"{LOOPBACK}:{port}", "port": port, "stranger": stranger}
    words, code, fix = BAD_INPUT[case]
    source, *rest = words.format(wrong_password=server.password_url(pg, SECRET), **values).split()
    done = cli("sync", source, "new.duckdb", *rest, code=code)
    [message] = done.stderr.splitlines()
    assert fix.format(**values) in message and SECRET not in message
    assert done.stdout == "" and list(tmp_path.iterdir()) == []


def test_a_password_is_neither_printed_nor_stored(server, pg, lite):
    url = server.password_url(make_items(pg))
    password = re.search(r":([^:]+)@", url)[1]
    done = cli("sync", url, lite, "--verbose", "--json")
    assert password not in done.output and password.encode() not in lite.path.read_bytes()


def test_the_demo_runs_each_step_and_leaves_nothing_behind(tmp_path):
    done = cli("demo")
    assert re.findall(r"^orders +(\w+)", done.stdout, re.MULTILINE) == [*["ok"] * 5, "drift", "repaired", "ok"]
    loads = re.findall(r"^orders +ok +cursor +\w+ +\S+ +(\S+) +(\S+) +(\S+)", done.stdout, re.MULTILINE)
    assert [" ".join(counts) for counts in loads] == ["5,000 0 0", "2 20 0", "1 0 0", "0 0 0", "0 0 1"]
    assert list(tmp_path.iterdir()) == []


def test_a_terminal_shows_a_bar_with_rate_and_time_left(pg, lite):
    pg.run("CREATE TABLE items AS SELECT n AS id, repeat('x', 200) AS body FROM generate_series(1, 150000) n; ANALYZE")
    screen, terminal = pty.openpty()
    command = [*COMMAND, "sync", pg.url, lite.url, "--track", "full", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as run:
        os.close(terminal)
        shown = b""
        with open(screen, "rb", buffering=0) as output, suppress(OSError):  # as a terminal ends on Linux
            while chunk := output.read(4096):
                shown += chunk
        assert run.stdout.read().startswith(b'{"status": "ok"')
    text = re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode())
    assert re.search(r"items .* [\d,]+ rows +[\d,]+ rows/s +\d\d:\d\d left", text)
