"""The source table, the ledger of what was committed to it, and the judgement of a target by that ledger.

Every change of a row, a delete too, raises its counter `n`, and a trigger notes the change in the same transaction.
So the ledger holds just what was committed, even where a writer never learnt the fate of its COMMIT.
"""

from collections import defaultdict
from dataclasses import dataclass

TABLE = "items"
COLUMNS = ("id", "n", "version", "updated_at", "amount", "note")
SCHEMA = """
DROP SCHEMA public CASCADE;
CREATE SCHEMA public;
CREATE TABLE items (
    id bigserial PRIMARY KEY,
    n integer NOT NULL DEFAULT 1,
    version bigserial,
    updated_at timestamptz NOT NULL DEFAULT now(),
    amount integer,
    note varchar(8)
);
CREATE INDEX ON items (updated_at);
CREATE INDEX ON items (version);
CREATE TABLE ledger (id bigint, n integer, image jsonb);

CREATE FUNCTION note_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP = 'DELETE' THEN
        INSERT INTO ledger VALUES (OLD.id, OLD.n + 1, NULL);
        RETURN OLD;
    ELSIF TG_OP = 'UPDATE' THEN
        NEW.n = OLD.n + 1;
        NEW.version = nextval('items_version_seq');
        NEW.updated_at = now();
    END IF;
    INSERT INTO ledger VALUES (NEW.id, NEW.n, to_jsonb(NEW) - 'updated_at');
    RETURN NEW;
END $$;
CREATE TRIGGER note_change BEFORE INSERT OR UPDATE OR DELETE ON items FOR EACH ROW EXECUTE FUNCTION note_change();

INSERT INTO items (amount, note, updated_at)
SELECT i, 'first', now() - (301 - i) * interval '1 second' FROM generate_series(1, 300) AS i;
"""


@dataclass(frozen=True)
class Violation:
    kind: str
    detail: str

    def __str__(self):
        return f"{self.kind}: {self.detail}"


@dataclass(frozen=True)
class Moment:
    """What had been committed at some time."""

    counters: dict[int, int]
    added: tuple[str, ...]


class Oracle:
    """Makes the source table anew, and follows it."""

    def __init__(self, source, scenario):
        self.source, self.scenario = source, scenario
        self.added = {}  # for each added column, what the rows that were there got
        self.changes = 0
        self._versions = defaultdict(dict)  # id, then counter, to the row as text; None for a delete
        self._counters = {}
        source.run(SCHEMA)

    def now(self):
        for id, n, image in self.source.rows("DELETE FROM ledger RETURNING id, n, image"):
            self._versions[id][n] = image and {name: _text(value) for name, value in image.items()}
            self._counters[id] = max(n, self._counters.get(id, 0))
            self.changes += 1
        return Moment(dict(self._counters), tuple(self.added))

    def judge(self, began, ended, before, after):
        """What is wrong with a run that started at the moment `began`, and turned the copy `before` into `after`."""
        if after.strays:
            yield Violation("stray", f"tables were left behind: {after.strays}")
        if after.saves != after.recorded:
            yield Violation("torn", f"{after.saves} positions were saved, but {after.recorded} runs recorded")
        if after.saves > before.saves:
            self.now()
            for name in {*COLUMNS, *began.added} - set(after.columns):
                yield Violation("lost", f"the column {name} is missing")
            yield from self._judge_rows(began, _by_id(before), _by_id(after))
        elif after != before:
            yield Violation("torn", f"the position was not saved, yet {before} became {after}")
        elif ended.ending == "ok" or "committed" in ended.steps:
            yield Violation("lost", "the run committed, but its position is not in the target")

    def _judge_rows(self, began, before, after):
        for id in sorted(began.counters.keys() | before.keys() | after.keys()):
            rows, earlier, versions = after.get(id, []), before.get(id, []), self._versions.get(id, {})
            for kind in self._faults(began.counters.get(id, 0), earlier, rows, versions):
                history = {n: "live" if image else "deleted" for n, image in sorted(versions.items())[-6:]}
                yield Violation(
                    kind,
                    f"id {id} was at {began.counters.get(id)} of {history} when the run began;"
                    f" the target had {earlier[-2:]} and has {rows[-2:]}",
                )

    def _faults(self, due, earlier, rows, versions):
        """For one id, whose counter stood at `due` when the run began."""
        appends, deletes = self.scenario.appends, self.scenario.deletes
        counters, earlier_counters = ([int(row["n"]) for row in some] for some in (rows, earlier))
        if len(rows) > (len(set(counters)) if appends else 1):
            yield "doubled"
        if not all(self._is_true(row, versions) for row in rows):
            yield "wrong"
        if counters and earlier_counters and counters[-1] < earlier_counters[-1]:
            yield "went back"
        if (appends and not set(earlier_counters) <= set(counters)) or (deletes != "apply" and earlier and not rows):
            yield "not kept"
        may_be_gone = not due or any(image is None for n, image in versions.items() if n >= due)
        if not rows or rows[-1].get("_deleted_at"):
            if not may_be_gone:
                yield "lost"
        elif counters[-1] < due and not (deletes == "ignore" and may_be_gone):
            yield "lost"

    def _is_true(self, row, versions):
        """Whether the source ever committed this row."""
        n = int(row["n"])
        image = versions.get(n)
        if not image:
            return False
        # A version that the source no longer has may lack its values of the columns that came later.
        excused = set() if n == max(versions) else {None}
        return all(row[name] == value for name, value in image.items() if name in row) and all(
            row[name] in {_text(default), *excused}
            for name, default in self.added.items()
            if name in row and name not in image
        )


def _by_id(copy):
    rows = defaultdict(list)
    for row in sorted(copy.records(), key=lambda row: int(row["n"])):
        rows[int(row["id"])].append(row)
    return rows


def _text(value):
    return None if value is None else str(value)
