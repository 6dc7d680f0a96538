"""What the user reads when a file system or a cluster misbehaves."""

import errno
import logging
import sqlite3
from unittest.mock import Mock

import pytest

from pymc_rdim import LikelihoodError
from tests.support import Recorder, drive, simulator_model


# What SQLite makes of ENOLCK, as from NFS, and of ENOSYS, as from Lustre.
@pytest.mark.parametrize("code", [sqlite3.SQLITE_BUSY, sqlite3.SQLITE_IOERR_LOCK])
def test_a_file_system_without_locks_is_named(code, tmp_path, monkeypatch):
    failure, connect = sqlite3.OperationalError("no lock"), sqlite3.connect
    failure.sqlite_errorcode = code

    def without_locks(*args, **options):
        return Mock(wraps=connect(*args, **options), **{"execute.side_effect": failure})

    monkeypatch.setattr(sqlite3, "connect", without_locks)
    with pytest.raises(OSError, match=r"does not lock files.*local disk") as caught:
        drive(simulator_model(Recorder()), checkpoint=tmp_path / "run.db")
    assert caught.value.errno == errno.ENOLCK
    assert [path.name for path in tmp_path.iterdir()] == ["run.db"]


def test_dask_adds_no_tracebacks_to_a_likelihoods_error(caplog):
    distributed = pytest.importorskip("distributed")

    def solve(x):
        if x[0] > 2:
            raise ArithmeticError("stiff")
        return -x @ x

    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, processes=False, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        # A traceback needs a task to end just as it is cancelled, which most runs bring about.
        for seed in range(8):
            with pytest.raises(LikelihoodError, match="stiff"):
                drive(simulator_model(solve), executor=client.get_executor(), random_seed=seed)
    logging.getLogger("tornado.application").error("another's", exc_info=KeyError())
    logged = [record.message for record in caplog.records if record.name.startswith("tornado")]
    assert logged == ["another's"]
