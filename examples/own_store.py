"""A custom store: counters in SQLite, shared by every process that opens the file.

    limiter = Limiter(SQLiteStore("limits.db"))

`run_pass` executes a check for any algorithm. The store adds a transaction, a clock and expiry.
To verify a custom store: `await ratelimit_asgi.testing.check_store(store)`.
"""

import sqlite3
import time
from contextlib import closing

from ratelimit_asgi.stores import Store, StoreError, run_pass

SCHEMA = """
    CREATE TABLE IF NOT EXISTS records (key PRIMARY KEY, record, expires);
    CREATE INDEX IF NOT EXISTS expiry ON records (expires);
    CREATE TABLE IF NOT EXISTS entries (key, number, entry, PRIMARY KEY (key, number));
    CREATE TRIGGER IF NOT EXISTS delete_entries AFTER DELETE ON records
        BEGIN DELETE FROM entries WHERE key = old.key; END;
"""


class SQLiteStore(Store):
    """Keeps counters in the SQLite database at `path`."""

    def __init__(self, path):
        self.path = path
        with closing(sqlite3.connect(path)) as database:
            database.executescript(SCHEMA)

    def run(self, steps, keys, now):
        """Execute one check in a transaction, and delete expired records."""
        try:
            # A connection per check is slow, but safe in any thread and after a fork.
            with closing(sqlite3.connect(self.path)) as database, database:
                database.execute("PRAGMA synchronous = OFF")
                database.execute("BEGIN IMMEDIATE")
                if now is None:
                    now = time.time_ns() // 1000
                outcomes = run_pass(SQLiteRecords(database), steps, keys, now)
                database.execute("DELETE FROM records WHERE expires <= ?", [now])
                return outcomes
        except sqlite3.Error as error:
            raise StoreError(str(error)) from error  # The limiter treats this as an outage.


class SQLiteRecords:
    """Implements `ratelimit_asgi.stores.Records` on an SQLite connection."""

    def __init__(self, database):
        self.database = database

    def get(self, key):
        return self.execute_sql("SELECT record FROM records WHERE key = ?", key)

    def put(self, key, record, expires):
        self.execute_sql("REPLACE INTO records VALUES (?, ?, ?)", key, record, expires)

    def get_entry(self, key, index):
        return self.execute_sql(
            "SELECT entry FROM entries WHERE key = ? AND number = ?", key, index
        )

    def put_entry(self, key, index, entry):
        if entry is None:
            self.execute_sql("DELETE FROM entries WHERE key = ? AND number = ?", key, index)
        else:
            self.execute_sql("REPLACE INTO entries VALUES (?, ?, ?)", key, index, entry)

    def clear_entries(self, key):
        self.execute_sql("DELETE FROM entries WHERE key = ?", key)

    def execute_sql(self, statement, *values):
        """Execute `statement`, and return the first column of its first row, or `None`."""
        row = self.database.execute(statement, values).fetchone()
        return row and row[0]
