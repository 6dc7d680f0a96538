import multiprocessing
import os
import signal
import sqlite3
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing

import numpy as np
import pytest

from pymc_rdim import LikelihoodError
from pymc_rdim.model.resume import WITNESSES
from tests.support import Recorder, drive, normal_model, scale_model, simulator_model, values


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.db"


def sample(likelihood, path, draws=200, **options):
    return values(
        drive(simulator_model(likelihood, shape=()), draws, checkpoint=path, **options), "x"
    )


@pytest.fixture(scope="module")
def whole():
    likelihood = Recorder()
    return sample(likelihood, None), len(likelihood.seen)


@pytest.mark.parametrize("share", [0.1, 0.9], ids=["in the fit", "in the chains"])
@pytest.mark.parametrize(
    ("error", "raised"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, LikelihoodError)]
)
def test_a_run_resumes_and_repeats_nothing(whole, path, share, error, raised):
    expected, calls = whole
    likelihood = Recorder(fail_at=int(share * calls), error=error)
    with pytest.raises(raised):
        sample(likelihood, path)
    np.testing.assert_array_equal(sample(likelihood, path), expected)
    assert len(likelihood.seen) <= calls + 2 * WITNESSES


class Killed(Recorder):
    def __call__(self, x):
        if len(self.seen) == 900 and multiprocessing.parent_process():
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__call__(x)


def test_after_kill_9(whole, path):
    process = multiprocessing.get_context("fork").Process(target=sample, args=(Killed(), path))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    likelihood = Recorder()
    np.testing.assert_array_equal(sample(likelihood, path), whole[0])
    assert len(likelihood.seen) < whole[1] - 200


def test_after_a_lost_worker(whole, path):
    with ProcessPoolExecutor(1) as pool, pytest.raises(BrokenProcessPool):
        sample(Killed(), path, executor=pool)
    likelihood = Recorder()
    np.testing.assert_array_equal(sample(likelihood, path), whole[0])
    assert len(likelihood.seen) < whole[1] - 800


def test_a_finished_run_extends_even_with_no_seed(path):
    short, likelihood = sample(Recorder(), path, 100, random_seed=None), Recorder()
    np.testing.assert_array_equal(sample(likelihood, path, 110, random_seed=None)[:, :100], short)
    assert len(likelihood.seen) < 150


def test_a_model_with_no_user_code(path):
    expected = values(drive(scale_model(), 50), "mu")
    for _ in range(2):
        np.testing.assert_array_equal(
            values(drive(scale_model(), 50, checkpoint=path), "mu"), expected
        )
    with pytest.raises(ValueError, match="other data"):
        drive(scale_model([0.3, -1.2, 2.1, 0.8, 1.2]), checkpoint=path)


def change_a_result(path):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(
            "UPDATE results SET npy = (SELECT npy FROM results WHERE rowid = 1) WHERE rowid = 9"
        )


REFUSALS = {
    "another model": lambda path: drive(normal_model()[0], checkpoint=path),
    "log density has changed": lambda path: sample(Recorder(centre=1.001), path),
    "another random_seed": lambda path: sample(Recorder(), path, random_seed=2),
}
DAMAGE = [
    change_a_result,
    lambda path: path.write_bytes(path.read_bytes()[:20_000]),
    lambda path: path.write_text("notes"),
]


@pytest.mark.parametrize(
    ("message", "damage"), [*((m, None) for m in REFUSALS), *(("damaged", d) for d in DAMAGE)]
)
def test_a_foreign_or_damaged_file_is_refused_and_untouched(path, message, damage):
    sample(Recorder(), path, 10)
    if damage:
        damage(path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        REFUSALS.get(message, lambda path: sample(Recorder(), path))(path)
    assert path.read_bytes() == before
