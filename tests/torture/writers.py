"""Sessions that change the source table while it is loaded, in every way that makes a commit easy to miss."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psycopg

# SKIP LOCKED, so that no writer waits for a slow one.
SOME_ROWS = "id IN (SELECT id FROM items WHERE id >= %s ORDER BY id LIMIT %s FOR UPDATE SKIP LOCKED)"
QUICK, SLOW = 2, 3
BURST = 4  # transactions of a quick writer for each run, at most: the table stays small on a slow machine too


class Writers:
    """Write for the length of a `with` block. A slow writer keeps its transaction open over whole runs."""

    def __init__(self, source, scenario, seed):
        self.source, self.scenario, self.seed = source, scenario, seed
        self.largest_amount, self.longest_note = 2**31 - 1, 8
        self._runs, self._hurried, self._stopping = 0, 0, False
        self._changed = threading.Condition()

    def __enter__(self):
        self._pool = ThreadPoolExecutor(QUICK + SLOW)
        self._sessions = [self._pool.submit(_Session(self, number).work) for number in range(QUICK + SLOW)]
        return self

    def __exit__(self, *_):
        self._announce(_stopping=True)
        self._pool.shutdown()
        for session in self._sessions:
            session.result()

    def next_run(self):
        self._announce(_runs=self._runs + 1)

    @contextmanager
    def hurried(self):
        """Keep no transaction open, so that an ALTER can have its lock, or a slot can be made."""
        self._announce(_hurried=self._hurried + 1)
        try:
            yield
        finally:
            self._announce(_hurried=self._hurried - 1)

    def linger(self, runs):
        with self._changed:
            until = self._runs + runs
            self._changed.wait_for(lambda: self._runs >= until or self._hurried or self._stopping)

    def pause(self, seconds):
        """False once it is time to stop."""
        with self._changed:
            return not self._changed.wait_for(lambda: self._stopping, seconds)

    def _announce(self, **news):
        with self._changed:
            vars(self).update(news)
            self._changed.notify_all()


class _Session:
    def __init__(self, writers, number):
        self._writers, self._is_slow, self._name = writers, number >= QUICK, f"writer{number}"
        self._random = random.Random(f"{writers.seed}/{number}")
        self._buried = []  # (id, counter) of rows whose delete is known to be committed
        self._highest = 300

    def work(self):
        failures = 0
        while failures < 1200:
            try:
                with closing(self._writers.source.connect()) as self._connection:
                    failures = 0
                    return self._write_until_stopped()
            except psycopg.OperationalError:  # the server is restarting
                failures += 1
                time.sleep(0.05)
        raise TimeoutError("the source did not come back")

    def _write_until_stopped(self):
        prepared = "SELECT 1 FROM pg_prepared_xacts WHERE gid = %s"
        if self._connection.execute(prepared, [self._name]).fetchone():  # it outlived a restart
            self._writers.linger(self._random.randint(0, 2))
            self._connection.execute(f"COMMIT PREPARED '{self._name}'")
        while True:
            for _ in range(1 if self._is_slow else BURST):
                if not self._writers.pause(self._random.uniform(0, 0.08)):
                    return
                self._transaction()
            if not self._is_slow:
                self._writers.linger(1)

    def _transaction(self):
        chance, execute = self._random.random, self._connection.execute
        execute("BEGIN")
        if chance() < 0.3:
            self._dawdle()  # its clock is fixed, but it has no id yet
        buried = []
        for _ in range(self._random.randint(1, 3)):
            if chance() < 0.35:
                execute("SAVEPOINT part")
                deleted = self._change()
                is_kept = chance() < 0.6
                execute("RELEASE part" if is_kept else "ROLLBACK TO part")
                buried += deleted if is_kept else []
            else:
                buried += self._change()
        ending = chance()
        if ending < 0.2 and self._is_slow:
            execute(f"PREPARE TRANSACTION '{self._name}'")
            self._dawdle()
            execute(f"COMMIT PREPARED '{self._name}'")
        else:
            self._dawdle()
            execute("COMMIT" if ending < 0.85 else "ROLLBACK")
        self._buried += buried if ending < 0.85 else []

    def _dawdle(self):
        if self._is_slow:
            self._writers.linger(self._random.randint(1, 5))
            self._writers.pause(self._random.uniform(0, 0.1))  # so as to end at any point of a run

    def _change(self):
        """Run one statement, and return the rows that it deleted."""
        writers, pick, execute = self._writers, self._random.randint, self._connection.execute
        values = [pick(0, writers.largest_amount), self._random.choice([None, "x" * pick(0, writers.longest_note)])]
        some, choice = [pick(1, self._highest), pick(1, 3)], self._random.random()
        if choice < 0.25:
            return execute(f"DELETE FROM items WHERE {SOME_ROWS} RETURNING id, n + 1", some).fetchall()
        if choice < 0.6 and writers.scenario.updates:
            execute(f"UPDATE items SET amount = %s, note = %s WHERE {SOME_ROWS}", values + some)
        elif choice < 0.7 and writers.scenario.updates and self._buried:
            id, n = self._buried.pop()
            execute("INSERT INTO items (id, n, amount, note) VALUES (%s, %s, %s, %s)", [id, n + 1, *values])
        else:
            insert = "INSERT INTO items (amount, note) SELECT %s, %s FROM generate_series(1, %s) RETURNING id"
            self._highest = execute(insert, [*values, pick(1, 4)]).fetchall()[-1][0]
        return []
