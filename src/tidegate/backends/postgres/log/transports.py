"""Two ways to get `pgoutput`'s messages out of a slot. Neither moves the slot by reading."""

from __future__ import annotations

import selectors
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import accumulate, pairwise

from tidegate.backends.postgres import copy, lost_sessions
from tidegate.backends.postgres.connection import Connection
from tidegate.backends.postgres.log import publication, slots
from tidegate.backends.postgres.log.positions import shown
from tidegate.errors import Error, Transient
from tidegate.model.changes import BATCH_BYTES

Messages = list[bytes]

# A status update: the LSNs received, flushed and applied, the time, and whether to reply at once.
_STATUS = struct.Struct(">cQQQq?")
_DATA = ord("w")
_DATA_HEADER = 25
_ROW_HEADER = 6  # the number of values in a row of COPY, and the length of the first


class Stream:
    """Read a slot through the replication protocol.

    The server decodes the log only once, while we parse, and sends new changes as they happen.
    """

    def __init__(self, connection: Connection, name: str, start: int, is_binary: bool) -> None:
        self.connection = connection
        self._channel = connection.driver.pgconn
        self.sent = 0  # the server has sent every commit before this
        # When we asked the server for its position, if it has sent nothing since.
        self.unanswered_since: float | None = None
        self._session = connection.set_up_streaming()
        options = f"proto_version '1', publication_names '{publication.NAME}'"
        if is_binary:
            options += ", binary 'true'"
        try:
            copy.begin(
                connection, f"START_REPLICATION SLOT {name} LOGICAL {shown(start)} ({options})"
            )
        except Transient:
            self.abandon()
            raise

    def receive(self, timeout: float) -> Messages:
        """Return the messages that have arrived.

        If none arrives within `timeout` seconds, ask the server for its position.
        """
        messages: Messages = []
        take = self._channel.get_copy_data
        volume = 0
        self._channel.consume_input()
        size, data = take(1)
        if size == 0:
            with selectors.DefaultSelector() as ready:
                ready.register(self._channel.socket, selectors.EVENT_READ)
                if not ready.select(timeout):
                    self._report(0)
                    self.unanswered_since = self.unanswered_since or time.monotonic()
            return messages
        self.connection.heard()
        self.unanswered_since = None
        while size > 0:
            if data[0] == _DATA:
                messages.append(bytes(data[_DATA_HEADER:]))
            else:
                self.sent = max(self.sent, int.from_bytes(data[1:9]))
            volume += size
            if volume > BATCH_BYTES:
                return messages
            size, data = take(1)
            if size == 0:  # libpq reads only some 16 kB at a time
                self._channel.consume_input()
                size, data = take(1)
        if size < 0:
            copy.results(self.connection)
            raise Transient(
                "The source ended the stream of its log, as it does to shut down.",
                "connection_lost",
            )
        if len(messages) > 8:
            time.sleep(0.003)  # waking for every message that the server sends slows both ends
        return messages

    def _report(self, flushed: int) -> None:
        # If `flushed` is 0, the slot does not move, and a server that shuts down does not wait for
        # us.
        self._channel.put_copy_data(_STATUS.pack(b"r", self.sent, flushed, 0, 0, not flushed))
        copy.flush(self.connection)

    def confirm(self, lsn: int) -> None:
        with self.connection.waiting():
            self._report(lsn)

    def abandon(self) -> None:
        """Close at once, and remember the session, which may keep the slot busy on the server."""
        self.connection.close()
        lost_sessions.add(self.connection.url, self._session)

    def close(self) -> None:
        """Close cleanly, so that the server takes the last confirmation and releases the slot."""
        with suppress(Error), self.connection.waiting():
            self._channel.put_copy_end(None)
            copy.flush(self.connection)
            deadline = time.monotonic() + 2
            while (size := self._channel.get_copy_data(1)[0]) >= 0:
                if time.monotonic() > deadline:
                    break
                if size == 0:
                    time.sleep(0.001)
                    self._channel.consume_input()
            else:
                copy.results(self.connection)
        self.abandon()


def peek(
    connection: Connection, name: str, until: int, starting: Callable[[int], None], is_binary: bool
) -> Iterator[Messages]:
    """Read a slot through SQL, which also works through a connection pooler.

    The server decodes from the slot's position each time, and `starting` is called with that
    position. If another run is streaming from the slot, a temporary copy of the slot is read.
    """
    with connection.transaction("READ ONLY"):
        slot = slots.find(connection, name)
        slot_to_read = name
        if slot and slot.is_active:
            slot_to_read = f"tidegate_look_{connection.query('SELECT pg_backend_pid()')[0][0]}"
            connection.query(
                f"SELECT pg_copy_logical_replication_slot('{name}', '{slot_to_read}', true)"
            )
            slot = slots.find(connection, slot_to_read)
        if slot is None:
            raise Transient(f"The slot {name} was dropped meanwhile. Run again.", "source_changed")
        starting(slot.confirmed)
        options = f"'proto_version', '1', 'publication_names', '{publication.NAME}'"
        if is_binary:
            options += ", 'binary', 'true'"
        rows = (
            f"SELECT data FROM pg_logical_slot_peek_binary_changes('{slot_to_read}', '{shown(until)}',"
            f" NULL, {options})"
        )
        with closing(copy.read_binary_rows(connection, rows)) as chunks:
            for chunk in chunks:
                data = bytes(chunk.data)
                bounds = pairwise(accumulate(chunk.sizes, initial=chunk.start))
                yield [data[start + _ROW_HEADER : end] for start, end in bounds]
        after = slots.find(connection, slot_to_read)
        if slot_to_read != name:
            slots.drop(connection, slot_to_read)
        if after is None or after.confirmed != slot.confirmed:
            raise Transient(
                f"Another run moved the slot {name} meanwhile. Run again.", "source_changed"
            )
