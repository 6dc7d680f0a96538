"""A run's evaluations in an SQLite file.

A run is a deterministic function of its seed and its evaluations, so replaying it against this
log resumes it exactly, in the fit as well as in the chains.
"""

import io
import json
import os
import sqlite3
import time
import zlib
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from pymc_rdim.numerics import Array

FORMAT = "pymc_rdim checkpoint"
VERSION = 1
COMMIT_SECONDS = 1.0


class Checkpoint:
    """An append-only table of results.

    Parameters
    ----------
    path : path-like
    header : dict
        Describes the run. It is written if the file is new; otherwise the stored one is read.

    Attributes
    ----------
    header : dict
    is_new : bool
    """

    def __init__(self, path: str | os.PathLike[str], header: dict[str, Any]) -> None:
        self.path = Path(path)
        self.is_new = not self.path.exists()
        if self.is_new:
            self._create(header)
        self._database = sqlite3.connect(self.path)
        try:
            self.header = self._verified_header()
        except (sqlite3.Error, ValueError, TypeError) as error:
            self._database.close()
            raise self.refusal(f"it is damaged, or is no checkpoint of ours ({error})") from error
        self._committed = time.monotonic()

    def refusal(self, reason: str) -> ValueError:
        """Return the error for a file that cannot be resumed."""
        return ValueError(
            f"Cannot resume from {self.path}: {reason}. The file is untouched. "
            "Give checkpoint= another path, or delete the file to start again."
        )

    def _create(self, header: dict[str, Any]) -> None:
        if not self.path.parent.is_dir():
            raise FileNotFoundError(f"checkpoint: the folder {self.path.parent} does not exist.")
        draft = self.path.with_name(self.path.name + ".partial")
        draft.unlink(missing_ok=True)
        text = json.dumps({"format": FORMAT, "version": VERSION, **header})
        with closing(sqlite3.connect(draft)) as database, database:
            database.execute("CREATE TABLE header (json TEXT, crc INTEGER)")
            database.execute("CREATE TABLE results (key BLOB PRIMARY KEY, npy BLOB, crc INTEGER)")
            database.execute("INSERT INTO header VALUES (?, ?)", (text, zlib.crc32(text.encode())))
        draft.replace(self.path)

    def _verified_header(self) -> dict[str, Any]:
        query = self._database.execute
        if query("PRAGMA integrity_check").fetchone() != ("ok",):
            raise ValueError("its tables are inconsistent")
        text, crc = query("SELECT json, crc FROM header").fetchone()
        header = json.loads(text)
        if zlib.crc32(text.encode()) != crc or header.get("format") != FORMAT:
            raise ValueError("its header is wrong")
        if header["version"] > VERSION:
            raise ValueError(f"format {header['version']} needs a newer pymc_rdim")
        if any(zlib.crc32(key + npy) != crc for key, npy, crc in query("SELECT * FROM results")):
            raise ValueError("a checksum fails")
        return header

    def get(self, key: bytes) -> list[Array] | None:
        """Return the arrays stored under a key."""
        row = self._database.execute("SELECT npy FROM results WHERE key = ?", (key,)).fetchone()
        if row is None:
            return None
        buffer, arrays = io.BytesIO(row[0]), []
        while buffer.tell() < len(row[0]):
            arrays.append(np.load(buffer, allow_pickle=False))
        return arrays

    def put(self, key: bytes, arrays: Sequence[Array]) -> None:
        """Store arrays under a key."""
        buffer = io.BytesIO()
        for array in arrays:
            np.save(buffer, array, allow_pickle=False)
        npy = buffer.getvalue()
        self._database.execute(
            "INSERT OR REPLACE INTO results VALUES (?, ?, ?)", (key, npy, zlib.crc32(key + npy))
        )
        if time.monotonic() - self._committed > COMMIT_SECONDS:
            self.commit()

    def commit(self) -> None:
        """Make what was stored durable, in one transaction."""
        self._database.commit()
        self._committed = time.monotonic()

    def close(self) -> None:
        """Commit and release the file."""
        self.commit()
        self._database.close()
