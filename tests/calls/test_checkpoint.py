import multiprocessing
import os
import resource
import signal
import sqlite3
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_rdim import LikelihoodError, black_box, sampling
from pymc_rdim.exact.chain import Chain
from pymc_rdim.fit import envelope as envelope_module
from pymc_rdim.results import statistics
from tests.support import (
    Recorder,
    assert_mean,
    drive,
    normal_model,
    scale_model,
    simulator_model,
    values,
)

SPOT_CHECKS = 20  # At most this many calls check that a function of a short run is unchanged.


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
    assert len(likelihood.seen) <= calls + SPOT_CHECKS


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
            "UPDATE calls SET result = (SELECT result FROM calls WHERE rowid = 1) WHERE rowid = 9"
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


def line(solve=lambda x: x, size=1, wall=np.inf, step=0.0, prior=3.0, y=2.0, show=lambda x: x):
    """By default x is N(1.8, 0.9). The solver repeats its result ``size`` times."""
    with pm.Model() as model:
        x = pm.Normal("x", 0, prior)
        pm.Normal("far", 100)
        mean = black_box(lambda x: np.full(size, solve(x)), x, shape=size).mean() if size else x
        pm.Normal("y", mean, 1, observed=y)
        pm.Potential("wall", pt.switch(x < wall, step * (x > 3.5), -np.inf))
        if show:
            pm.Deterministic("shown", black_box(show, x, shape=()) if size == 1 else show(x))
    return model


CHANGES = {
    "NaN mended": ({"solve": lambda x: np.nan if x > 2 else x}, {}),
    "inf mended in a tail": ({"solve": lambda x: np.inf if x > 4 else x}, {}),
    "NaN in a tail": ({}, {"solve": lambda x: np.nan if x < -0.5 else x}),
    "function in the middle": ({}, {"solve": lambda x: x + 0.1 * (1 < x < 2.5)}),
    "wall in a tail": ({}, {"wall": 4.5}),
    "wall removed": ({"wall": 2.0}, {}),
    "Potential in a tail": ({}, {"step": 0.1}),
    "prior": ({}, {"prior": 3.1}),
    "data": ({}, {"y": 2.01}),
}


@pytest.mark.parametrize(
    ("change", "size"),
    [(change, size) for change in CHANGES for size in (1, 3000)]
    + [(change, 0) for change in ("wall in a tail", "wall removed", "Potential in a tail")],
)
def test_a_changed_density_is_refused_and_loses_nothing(path, change, size):
    old, new = CHANGES[change]
    drive(line(size=size, **old), 100, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="log density has changed"):
        drive(line(size=size, **new), 100, checkpoint=path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("size", [0, 1])
def test_what_is_recorded_may_change(path, size):
    first = drive(line(size=size), 50, checkpoint=path)
    other = drive(line(size=size), 50, checkpoint=path, var_names=["far"])
    np.testing.assert_array_equal(values(other, "far"), values(first, "far"))
    scaled = drive(line(size=size, show=lambda x: 100 * x), 50, checkpoint=path)
    np.testing.assert_allclose(values(scaled, "shown"), 100 * values(first, "x"))


@pytest.mark.slow
def test_bulky_results_leave_a_small_file_that_resumes(path):
    def run(counter, checkpoint):
        model = line(lambda x: x + 0 * counter(x), size=100_000, show=None)
        return values(drive(model, 50, checkpoint=checkpoint), "x")

    expected = run(whole := Recorder(), None)
    counter = Recorder(error=KeyboardInterrupt)
    for share in (0.3, 0.97):
        counter.fail_at = int(share * len(whole.seen))
        with pytest.raises(KeyboardInterrupt):
            run(counter, path)
    np.testing.assert_array_equal(run(counter, path), expected)
    assert len(counter.seen) <= len(whole.seen) + 4 * SPOT_CHECKS
    assert path.stat().st_size < 2000 * len(whole.seen)


def test_bulky_arguments_leave_a_small_file_that_is_still_checked(path):
    def run(likelihood):
        with pm.Model():
            field = pm.Normal("x", 0, 3) * np.ones(10_000)
            pm.Potential("p", black_box(lambda field: likelihood(field[0]), field, shape=()))
            return values(drive(draws=50, checkpoint=path), "x")

    np.testing.assert_array_equal(run(first := Recorder()), run(again := Recorder()))
    assert len(again.seen) <= SPOT_CHECKS
    assert path.stat().st_size < 2000 * len(first.seen)
    with pytest.raises(ValueError, match="log density has changed"):
        run(Recorder(centre=1.01))


def act_as_a_later_release(monkeypatch):
    """Make the fit and the chains ask for other points, and add a statistic."""
    fit = sampling.fit_target

    class LaterChain(Chain):
        def __init__(self, loop, move, time, rng, least_batch):
            super().__init__(loop, move, time, rng.spawn(7)[-1], least_batch)

        def run(self, count, later=0):
            return super().run(count, later) | {"added": np.ones(count)}

    monkeypatch.setattr(envelope_module, "Chain", LaterChain)
    monkeypatch.setattr(
        sampling, "fit_target", lambda t, rng, *a, **k: fit(t, rng.spawn(7)[-1], *a, **k)
    )
    monkeypatch.setitem(statistics.REJECTION, "added", float)


def test_a_later_release_goes_on_from_the_stored_draws_and_resumes_in_turn(path, monkeypatch):
    first = sample(Recorder(), path, 100)
    act_as_a_later_release(monkeypatch)
    twin = path.with_name("twin.db")
    twin.write_bytes(path.read_bytes())
    idata = drive(simulator_model(whole := Recorder(), shape=()), 300, checkpoint=path)
    np.testing.assert_array_equal(values(idata, "x")[:, :100], first)
    np.testing.assert_array_equal(np.isnan(values(idata, "added")[0]), np.arange(300) < 100)
    assert len(whole.seen) < 1.1 * values(idata, "rdim_n_trials")[:, 100:].sum() + SPOT_CHECKS
    assert_mean(values(idata, "x")[:, 100:, 0], 0.9)
    likelihood = Recorder(fail_at=len(whole.seen) // 2, error=KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        sample(likelihood, twin, 300)
    np.testing.assert_array_equal(sample(likelihood, twin, 300), values(idata, "x"))


OTHER_SETTINGS = {
    "target_ess": {"target_ess": 600},
    "chains": {"chains": 2},
    "log_c": {"log_c": -1.0},
    "max_evaluations": {"max_evaluations": 4000, "draws": 1000},
    "effort": {"effort": 3},
    "initvals": {"initvals": {"x": [2.0, -1.0]}},
}


@pytest.mark.parametrize("options", OTHER_SETTINGS.values(), ids=OTHER_SETTINGS)
def test_other_settings_give_the_draws_of_a_run_with_no_file(path, options):
    sample(Recorder(), path, 60)
    np.testing.assert_array_equal(*(sample(Recorder(), p, **options) for p in (None, path)))


def test_a_second_run_is_refused_and_the_first_goes_on(whole, path):
    refusals = []

    class Intruding(Recorder):
        def __call__(self, x):
            if len(self.seen) == 100:
                with pytest.raises(ValueError, match="in use by another run") as caught:
                    sample(Recorder(), path)
                refusals.append(str(caught.value))
            return super().__call__(x)

    np.testing.assert_array_equal(sample(Intruding(), path), whole[0])
    assert "delete" not in refusals[0]


def test_a_full_disk_is_named_and_the_run_resumes(whole, path):
    limits, likelihood = resource.getrlimit(resource.RLIMIT_FSIZE), Recorder()
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, limits[1]))
    try:
        with pytest.raises(OSError, match="disk is full"):
            sample(likelihood, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    np.testing.assert_array_equal(sample(likelihood := Recorder(), path), whole[0])
    assert len(likelihood.seen) < whole[1] - 100


def test_a_leftover_journal_does_not_spoil_a_new_file(whole, path):
    sample(Recorder(centre=5.0), path, 10)
    journal = path.with_name(path.name + "-journal")
    with closing(sqlite3.connect(path)) as database:
        # With no cache to hold the change, the journal is as a killed run leaves it.
        database.execute("PRAGMA cache_size = 1")
        database.execute("DELETE FROM calls WHERE rowid % 2")
        left = journal.read_bytes()
    path.unlink()
    journal.write_bytes(left)
    np.testing.assert_array_equal(sample(Recorder(), path), whole[0])


def test_a_folder_is_refused_before_any_call(tmp_path):
    with pytest.raises(IsADirectoryError, match=r"checkpoint: .* is a folder"):
        sample(Recorder(fail_at=0), tmp_path)
