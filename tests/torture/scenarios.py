"""The ways of loading that the torture run covers. Each line is run into every target."""

from dataclasses import dataclass

TARGETS = ("postgres", "duckdb", "sqlite")


@dataclass(frozen=True)
class Scenario:
    name: str
    options: dict  # for `tidegate.sync`
    updates: bool = True  # whether writers may use an id again, which a cursor on the id cannot see

    @property
    def track(self):
        return self.options.get("track")

    @property
    def keeps_versions(self):
        return self.options.get("mode") in ("append", "scd2")

    @property
    def deletes(self):
        is_blind = self.options.get("mode") == "append" or {"cursor", "flag"} & self.options.keys()
        return self.options.get("deletes", "ignore" if is_blind else "apply")


# With no look-back, only the list of open transactions stands between a slow writer and a lost row.
STAMP = {"cursor": "updated_at", "lookback": "0s"}
FLAG = {"track": "flag", "flag": "synced"}
RANGES = {"range_rows": 60, "jobs": 2}

SCENARIOS = {
    scenario.name: scenario
    for scenario in (
        Scenario("stamp", STAMP),
        Scenario("stamp-apply", STAMP | {"deletes": "apply"}),
        Scenario("stamp-append", STAMP | {"mode": "append"}),
        Scenario("version-apply", {"cursor": "version", "deletes": "apply"}),
        Scenario("version-mark", {"cursor": "version", "deletes": "mark"}),
        Scenario("id-append", {"cursor": "id", "mode": "append"}, updates=False),
        Scenario("xmin", {"track": "xmin"}),
        Scenario("xmin-mark", {"track": "xmin", "deletes": "mark"}),
        Scenario("xmin-append", {"track": "xmin", "mode": "append"}),
        Scenario("checksum", {"track": "checksum"}),
        Scenario("checksum-mark", {"track": "checksum", "deletes": "mark"}),
        Scenario("checksum-append", {"track": "checksum", "mode": "append"}),
        Scenario("full", {"track": "full"}),
        Scenario("groups", STAMP | {"mode": "delete+insert", "deletes": "apply"}),
        Scenario("replace", {"mode": "replace"}),
        Scenario("log", {"track": "log"}),
        Scenario("log-mark", {"track": "log", "deletes": "mark"}),
        Scenario("log-append", {"track": "log", "mode": "append"}),
        Scenario("log-history", {"track": "log", "mode": "scd2"}),
        Scenario("log-follow", {"track": "log", "mode": "append", "follow": True, "every": "0.1s"}),
        Scenario("changelog", {"track": "changelog"}),
        Scenario("changelog-mark", {"track": "changelog", "deletes": "mark"}),
        Scenario("flag", FLAG),
        Scenario("flag-apply", FLAG | {"deletes": "apply"}),
        Scenario("ranges-stamp", STAMP | {"deletes": "apply"} | RANGES),
        Scenario("ranges-log", {"track": "log"} | RANGES),
        Scenario("ranges-full", {"track": "full"} | RANGES),
    )
}
