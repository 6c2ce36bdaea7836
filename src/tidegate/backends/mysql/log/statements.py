"""What a logged statement may have done to a table. Whatever is not understood counts as a change of every row."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from tidegate.records import record
from tidegate.schema import TableName

_TOKEN = re.compile(
    r"""/\*M?!\d*|\*/|/\*.*?\*/|(?:--\s|\#)[^\n]*
    |(`(?:[^`]|``)*`|"(?:[^"]|"")*"|'(?:[^'\\]|\\.|'')*'|[\w$\x80-\U0010ffff]+|\S)""",
    re.DOTALL | re.VERBOSE,
)
_IDLE = frozenset({"grant", "revoke", "flush", "analyze", "optimize", "install", "uninstall", "set"})
_DEFINING = frozenset({"create", "alter", "drop", "rename", "truncate", "repair"})
_OBJECTS = frozenset({"table", "tables", "database", "schema"})
_MODIFIERS = frozenset({"or", "replace", "online", "ignore", "no_write_to_binlog", "local"})
# Clauses of ALTER TABLE that leave every row and value alone.
_HARMLESS = re.compile(
    r"(add|drop|rename|alter) (index|key|unique|fulltext|spatial|check|primary) |add (constraint|foreign|partition) "
    r"|alter |(algorithm|lock|comment|auto_increment|force|row_format|key_block_size|stats_\w+) |engine (= )?innodb $"
    r"|(enable|disable) keys |(reorganize|coalesce|rebuild|optimize|analyze) partition |remove partitioning "
    r"|partition by |(default )?(character set|charset|collate) "
)
_FILLERS = frozenset({"column", "if", "not", "exists"})


def tokens(text: str) -> list[str]:
    """Without comments, but with what a comment holds for servers of a certain version."""
    return [token for token in _TOKEN.findall(text) if token]


def unquoted(token: str) -> str:
    return token[1:-1].replace(token[0] * 2, token[0]) if token[0] in '`"' else token


@record
class Statement:
    database: str
    words: tuple[str, ...]  # in lower case
    spelled: tuple[str, ...]

    @staticmethod
    def parse(database: str, text: str) -> Statement:
        spelled = tuple(tokens(text))
        words = tuple(word.lower() for word in spelled)
        start = words.index("for") + 1 if words[:2] == ("set", "statement") and "for" in words else 0
        return Statement(database, words[start:], spelled[start:])

    @property
    def writes(self) -> bool:
        """Whether it is logged in place of its rows. By a trigger, view or function it may reach any table."""
        return bool(self.words) and self.words[0] not in _IDLE | _DEFINING

    @property
    def _subject(self) -> tuple[str, ...]:
        """From the word that says what kind of thing is defined."""
        return next((self.words[at:] for at, word in enumerate(self.words) if at and word not in _MODIFIERS), ())

    def concerns(self, table: TableName) -> bool:
        subject = self._subject
        if not subject or self.words[0] not in _DEFINING:
            return False
        if subject[0] in ("database", "schema"):
            drops = self.words[0] == "drop" or self.words[1] == "or"
            return drops and any(_may_be(word, table.schema) for word in subject[1:])
        if self.words[0] != "truncate" and subject[0] not in _OBJECTS:
            return False
        words = [word for word in subject if word not in (*_OBJECTS, "if", "not", "exists")]
        moves = any(word in ("rename", "exchange", "convert") for word in words)
        if self.words[0] == "create" or (self.words[0] == "alter" and not moves):  # others are only referred to
            words = words[: 3 if words[1:2] == ["."] else 1]
        padded = ["", "", *words, ""]
        return any(
            _may_be(name, table.name) and _may_be(schema if dot == "." else self.database.lower(), table.schema)
            for schema, dot, name, after in zip(padded, padded[1:], padded[2:], padded[3:], strict=False)
            if after != "."
        )

    def truncates(self, table: TableName) -> bool:
        """Only where the name leaves no doubt, since letter case may tell two tables apart."""
        names = [unquoted(word) for word in self.spelled[1:] if word.lower() not in ("table", ";")]
        is_named = names == [table.schema, ".", table.name] or [self.database, *names] == [table.schema, table.name]
        return self.words[0] == "truncate" and is_named

    def alteration(self) -> Alteration | None:
        """None unless it is an ALTER TABLE that adds no row, and rewrites no column that it does not name."""
        subject = [word for word in self._subject if word not in ("if", "exists")]
        if self.words[0] != "alter" or "ignore" in self.words[:3] or "'" in self.words:
            return None
        clauses = list(_clauses(subject[4 if subject[2:3] == ["."] else 2 :]))
        if clauses and clauses[0][:2] in (["drop", "partition"], ["truncate", "partition"]):
            return Alteration(loses_rows=True)
        removed, modified, adds = [], [], False
        for clause in clauses:
            names = [unquoted(word) for word in clause[1:] if word not in _FILLERS]
            if "versioning" in clause or ("auto_increment" in clause[1:] and clause[0] != "add"):
                return None
            if _HARMLESS.match(" ".join([*clause, ""])):
                continue
            if clause[0] == "add":
                adds = True
            elif clause[0] == "modify" or (clause[0] == "change" and names[0] == names[1]):
                modified.append(names[0])
            elif clause[0] == "change" or clause[:2] == ["rename", "column"] or _drops_column(clause):
                removed.append(names[0])
            else:
                return None
        return Alteration(tuple(removed), tuple(modified), adds or bool(removed or modified))


@record
class Alteration:
    removed: tuple[str, ...] = ()  # columns that were dropped or renamed
    modified: tuple[str, ...] = ()
    moves_columns: bool = False  # or may have
    loses_rows: bool = False


def _drops_column(clause: Sequence[str]) -> bool:
    """A foreign key that is gone may have cascaded while it was there."""
    return clause[0] == "drop" and clause[1] not in ("foreign", "constraint")


def _may_be(word: str, name: str) -> bool:
    """A statement is logged in its client's character set, which is not always UTF-8."""
    return bool(word) and (unquoted(word) == name.lower() or ("\ufffd" in word and not name.isascii()))


def _clauses(words: Sequence[str]) -> Iterator[list[str]]:
    clause: list[str] = []
    depth = 0
    for word in (*words, ","):
        depth += (word == "(") - (word == ")")
        if word != "," or depth:
            clause.append(word)
        elif clause:
            yield clause
            clause = []
