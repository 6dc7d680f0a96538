"""A run's calls to the user's code, and its other records, in an SQLite file."""

import errno
import json
import os
import sqlite3
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from pymc_rdim.calls.spot_checks import BULKY_BYTES, Call, nbytes, sketch
from pymc_rdim.calls.tasks import Row

FORMAT = "pymc_rdim checkpoint"
VERSION = 2
COMMIT_SECONDS = 1.0
LOCK_SECONDS = 0.5  # How long to wait for another run to release the file.
PENDING_BYTES = 2**25  # Bulky results wait in the file, up to this, for the densities they give.

# Each table ends in a checksum of the other columns.
_TABLES = {
    "header": "json TEXT",
    "calls": "key BLOB PRIMARY KEY, function TEXT, arguments BLOB, result BLOB, bytes INTEGER",
    "pending": "key BLOB PRIMARY KEY, result BLOB",
    "records": "name TEXT PRIMARY KEY, json TEXT, arrays BLOB",
}
_VERSION_1_TABLES = {"header": "json TEXT", "results": "key BLOB PRIMARY KEY, npy BLOB"}
_PRIMARY_CODE = 0xFF  # The part of SQLite's error code that names the kind of error.
_LOCK_FAILURES = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_IOERR_LOCK, sqlite3.SQLITE_IOERR_RDLOCK)


class Checkpoint:
    """An open file, which no other run can use until it is closed.

    Parameters
    ----------
    path : path-like
    header : dict
        Describes the run. It is written if the file is new; otherwise the stored one is read.

    Attributes
    ----------
    header : dict
    call_bytes : int
        The size of the largest result, or list of arguments, so far.
    """

    def __init__(self, path: str | os.PathLike[str], header: dict[str, Any]) -> None:
        self.path = Path(path)
        if self.path.is_dir():
            raise IsADirectoryError(
                f"checkpoint: {self.path} is a folder. Name a file, such as {self.path / 'run.db'}."
            )
        if not self.path.parent.is_dir():
            raise FileNotFoundError(f"checkpoint: the folder {self.path.parent} does not exist.")
        self._committed, self._unsaved_seconds, self._room = time.monotonic(), 0.0, 0
        self.call_bytes = 0
        with self._explained():
            self._database = sqlite3.connect(self.path, timeout=LOCK_SECONDS)
        try:
            self._lock_or_create(header)
            self.header = self._verified_header()
        except BaseException:
            self._database.close()
            raise

    def refusal(self, reason: str) -> ValueError:
        """Return the error for a file that cannot be resumed."""
        return ValueError(
            f"Cannot resume from {self.path}: {reason}. The file is untouched. "
            "Give checkpoint= another path, or delete the file to start again."
        )

    def query(self, sql: str, *values: Any) -> Iterator[Any]:
        """Yield the rows that a statement selects."""
        with self._explained():
            yield from self._database.execute(sql, values)

    def get_call(self, key: bytes, function: str, arguments: Row) -> Row | None:
        """Return a call's result, if all of it is stored."""
        sql = "SELECT result FROM calls WHERE key = ? AND bytes <= ? UNION ALL "
        found = [
            *self.query(sql + "SELECT result FROM pending WHERE key = ?", key, BULKY_BYTES, key)
        ]
        return _unpacked(found[0][0]) if found else None

    def put_call(self, key: bytes, function: str, call: Call, seconds: float) -> None:
        """Store a call that took this long."""
        size = max(nbytes(call.arguments), nbytes(call.result))
        self.call_bytes = max(self.call_bytes, size)
        self._unsaved_seconds += seconds
        if size > BULKY_BYTES and nbytes(call.result) <= self._room:
            self._room -= nbytes(call.result)
            self._insert("pending", key, _packed(call.result))
        arguments = _packed(call.arguments) if nbytes(call.arguments) <= BULKY_BYTES else None
        self._insert("calls", key, function, arguments, _packed(sketch(call.result)), size)
        self._commit_if_due()

    def calls(self, function: str) -> list[Call]:
        """Return the calls to a function, oldest first, with bulky results as sketches."""
        sql = "SELECT arguments, result FROM calls WHERE function = ? AND arguments IS NOT NULL"
        return [Call(*map(_unpacked, row)) for row in self.query(f"{sql} ORDER BY rowid", function)]

    def forget_calls(self, function: str) -> None:
        """Delete the calls to a function."""
        self._execute("DELETE FROM calls WHERE function = ?", function)

    @contextmanager
    def holding_bulky(self) -> Iterator[None]:
        """Keep bulky calls whole until the block has stored what it makes of them."""
        self._room = PENDING_BYTES
        try:
            yield
        finally:
            self._room = 0
        if self.call_bytes > BULKY_BYTES:
            self._execute("DELETE FROM pending")

    def put_record(self, name: str, fields: dict[str, Any], arrays: Row) -> None:
        """Store JSON and arrays under a name, unless it is taken."""
        self._insert("records", name, json.dumps(fields), _packed(arrays))
        self._commit_if_due()

    def records(self, prefix: str) -> list[tuple[dict[str, Any], Row]]:
        """Return the records whose names start so, oldest first."""
        sql = "SELECT json, arrays FROM records WHERE name GLOB ? ORDER BY rowid"
        return [(json.loads(text), _unpacked(blob)) for text, blob in self.query(sql, prefix + "*")]

    def commit(self) -> None:
        """Make what was stored durable, in one transaction."""
        with self._explained():
            self._database.commit()
        self._committed, self._unsaved_seconds = time.monotonic(), 0.0

    def close(self) -> None:
        """Commit and release the file."""
        try:
            self.commit()
        finally:
            self._database.close()

    def _commit_if_due(self) -> None:
        if max(time.monotonic() - self._committed, self._unsaved_seconds) > COMMIT_SECONDS:
            self.commit()

    def _execute(self, sql: str, *values: Any) -> None:
        list(self.query(sql, *values))

    def _insert(self, table: str, *row: Any) -> None:
        self._execute(
            f"INSERT OR IGNORE INTO {table} VALUES ({'?, ' * len(row)}?)", *row, _crc(row)
        )

    def _lock_or_create(self, header: dict[str, Any]) -> None:
        # The file is made in place, as SQLite discards any journal that it finds by an empty file.
        self._execute("PRAGMA locking_mode = EXCLUSIVE")
        if not self.path.stat().st_size:
            self._execute("PRAGMA auto_vacuum = FULL")
        ((page_size,),) = self.query("PRAGMA page_size")
        ((pages,),) = self.query("PRAGMA page_count")
        # A run that is killed at once leaves one page. SQLite would also write over a shorter stub.
        if self.path.stat().st_size % page_size:
            raise self._damage("it is cut short")
        self._execute("BEGIN EXCLUSIVE")
        if pages <= 1 and not [*self.query("SELECT name FROM sqlite_master")]:
            for table, columns in _TABLES.items():
                self._execute(_definition(table, columns))
            self._insert("header", json.dumps({"format": FORMAT, "version": VERSION, **header}))
        self.commit()

    def _verified_header(self) -> dict[str, Any]:
        if [*self.query("PRAGMA integrity_check")] != [("ok",)]:
            raise self._damage("its tables are inconsistent")
        rows = [*self.query("SELECT json, crc FROM header")]
        if len(rows) != 1 or _crc(rows[0][:1]) != rows[0][1] or FORMAT not in str(rows[0][0]):
            raise self._damage("its header is wrong")
        header = json.loads(rows[0][0])
        if header["version"] > VERSION:
            raise ValueError(
                f"Cannot resume from {self.path}: format {header['version']} needs a newer "
                "pymc_rdim. The file is untouched. Upgrade, or give checkpoint= another path."
            )
        for table, columns in (_TABLES if header["version"] > 1 else _VERSION_1_TABLES).items():
            self._verify_table(table, columns)
        if header["version"] > 1:
            ((self.call_bytes,),) = self.query("SELECT coalesce(max(bytes), 0) FROM calls")
        return header

    def _verify_table(self, table: str, columns: str) -> None:
        sql = "SELECT sql FROM sqlite_master WHERE type = 'table' AND name = ?"
        if [*self.query(sql, table)] != [(_definition(table, columns),)]:
            raise self._damage(f"its table of {table} is missing or altered")
        # The checksum is of the bytes, which are the same if a blob has turned into text.
        for name, kind, *_ in map(str.split, columns.split(",")):
            sql = f"SELECT 1 FROM {table} WHERE typeof({name}) NOT IN ('null', ?)"
            if [*self.query(sql, kind.lower())]:
                raise self._damage("a value has the wrong type")
        if any(_crc(row) != crc for *row, crc in self.query(f"SELECT * FROM {table}")):
            raise self._damage("a checksum fails")

    def _damage(self, detail: object) -> ValueError:
        return self.refusal(f"it is damaged, or is no checkpoint of ours ({detail})")

    def _is_writable(self) -> bool:
        return all(os.access(path, os.W_OK) for path in (self.path, self.path.parent))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn SQLite's errors into ones that name the cause and the remedy."""
        try:
            yield
        except UnicodeDecodeError as error:  # SQLite's own message quotes the damaged text.
            raise self._damage("it holds unreadable text") from error
        except sqlite3.Error as error:
            if _is_lock_failure(error) and not _has_locks(self.path.parent):
                raise OSError(
                    errno.ENOLCK,
                    f"Cannot use the checkpoint {self.path}: its file system does not lock files, "
                    "as some network ones do not. Give checkpoint= a path on a local disk.",
                ) from error
            code = getattr(error, "sqlite_errorcode", 0) & _PRIMARY_CODE
            if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
                raise ValueError(
                    f"The checkpoint {self.path} is locked: it is in use by another run or program."
                    " Wait for that to end, or give checkpoint= another path."
                ) from error
            if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise OSError(
                    errno.ENOSPC if code == sqlite3.SQLITE_FULL else errno.EIO,
                    f"Cannot write the checkpoint {self.path}: the disk is full or failing "
                    f"({error}). What was saved is safe. Free some space, or move the file, and "
                    "run again to resume.",
                ) from error
            is_denied = code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM)
            # A damaged header makes a file read-only too.
            if is_denied or (code == sqlite3.SQLITE_READONLY and not self._is_writable()):
                raise PermissionError(
                    f"Cannot write the checkpoint {self.path} ({error}). Make it and its folder "
                    "writable, or copy it to one that is."
                ) from error
            raise self._damage(error) from error


def _is_lock_failure(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) in _LOCK_FAILURES


def _has_locks(folder: Path) -> bool:
    """Try to lock a new file: SQLite reports a lock that cannot be had as one that is taken."""
    try:
        with (
            suppress(OSError),
            tempfile.NamedTemporaryFile(dir=folder) as file,
            closing(sqlite3.connect(file.name, timeout=0)) as database,
        ):
            database.execute("PRAGMA page_count")
    except sqlite3.Error as error:
        return not _is_lock_failure(error)
    return True


def _definition(table: str, columns: str) -> str:
    return f"CREATE TABLE {table} ({columns}, crc INTEGER)"


def _crc(row: Any) -> int:
    return zlib.crc32(b"".join(v if isinstance(v, bytes) else str(v).encode() for v in row))


def _packed(arrays: Row) -> bytes:
    """Return a line of JSON with the dtypes and shapes, and then the raw data."""
    layout = json.dumps([[a.dtype.str, *a.shape] for a in arrays], separators=(",", ":"))
    return b"".join([layout.encode(), b"\n", *(a.tobytes() for a in arrays)])


def _unpacked(blob: bytes) -> Row:
    arrays, offset = [], blob.index(b"\n") + 1
    for dtype, *shape in json.loads(blob[:offset]):
        arrays.append(np.ndarray(shape, dtype, blob, offset).copy())
        offset += arrays[-1].nbytes
    return arrays
