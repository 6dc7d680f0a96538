"""What a checkpoint holds is used only with the options and the function that it came from."""

import numpy as np
import pymc as pm
import pytest

from pymc_rdim import black_box, fit_envelope
from pymc_rdim.calls.checkpoint import Checkpoint
from pymc_rdim.calls.spot_checks import CALLS_PER_CHECK, Call, choose
from tests.calls.test_checkpoint import SPOT_CHECKS, act_as_a_later_release
from tests.results.draws import as_run
from tests.support import Recorder, assert_mean, drive, normal_model, simulator_model, values


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.db"


def needle(width, calls, initval=None):
    """Half of the mass lies in a narrow mode at 2.5."""

    def log_likelihood(x, y):
        calls.append((float(x), float(y)))
        narrow = -((x - 2.5) ** 2 + (y - 2.5) ** 2) / 2 / width**2 - 2 * np.log(width)
        return np.logaddexp(-((x + 2.5) ** 2 + (y + 2.5) ** 2) / 2, narrow)

    with pm.Model() as model:
        x, y = (pm.Uniform(name, -10, 10, initval=initval) for name in "xy")
        pm.Potential("p", black_box(log_likelihood, x, y, shape=()))
    return model


def is_in_needle(idata):
    return values(idata, "x") + values(idata, "y") > 3


def test_more_effort_fits_again_and_repeats_no_call(path):
    first, second = [], []
    hasty = drive(needle(0.2, first), 300, checkpoint=path)
    idata = drive(needle(0.2, second), 300, checkpoint=path, effort=5)
    assert idata.sample_stats.attrs["evaluations"] > hasty.sample_stats.attrs["evaluations"]
    assert_mean(is_in_needle(idata), 0.5)
    assert len(set(first) & set(second)) <= 2 * SPOT_CHECKS
    fresh = drive(needle(0.2, []), 300, effort=5)
    np.testing.assert_array_equal(values(idata, "x"), values(fresh, "x"))


def test_a_new_initial_point_fits_again_and_the_old_one_keeps_its_draws(path):
    first = drive(needle(1e-3, made := []), 200, checkpoint=path)
    assert not is_in_needle(first).any()
    assert_mean(is_in_needle(drive(needle(1e-3, made, initval=2.5), 200, checkpoint=path)), 0.5)
    again = drive(needle(1e-3, calls := []), 200, checkpoint=path)
    np.testing.assert_array_equal(values(again, "x"), values(first, "x"))
    assert len(calls) <= len(made) / CALLS_PER_CHECK + SPOT_CHECKS


def stored_fits(path):
    checkpoint = Checkpoint(path, {})
    count = len(checkpoint.records("envelope/"))
    checkpoint.close()
    return count


def test_every_option_that_shapes_the_fit_has_a_fit_of_its_own(path):
    with pm.Model() as model:
        pm.Normal("x"), pm.Normal("y")
    z = np.random.default_rng(0).normal(size=(2, 1, 100))
    # The draws that become starts are the same in both runs; only the head start differs.
    swapped = z.copy()
    swapped[0, 0, :2] = z[0, 0, 1::-1]
    settings = [
        {},
        {"effort": 2},
        {"effort": 0.5},
        {"initvals": {"x": 1.0, "y": 0.0}},
        {"initvals": {"x": 1.0}},
        {"initvals": as_run(x=z[0], y=z[1])},
        {"initvals": as_run(x=swapped[0], y=swapped[1])},
        {"envelope": fit_envelope(model=model)},
    ]
    for count, options in enumerate(settings, 1):
        drive(model, 5, chains=1, checkpoint=path, **options)
        assert stored_fits(path) == count
    for options in [*settings, {"effort": 1}, {"effort": np.float32(2)}]:
        drive(model, 5, chains=1, checkpoint=path, **options)
    assert stored_fits(path) == len(settings)


def test_a_run_from_a_saved_envelope_keeps_its_draws_after_an_upgrade(path, monkeypatch):
    options = {"checkpoint": path, "envelope": fit_envelope(model=simulator_model(Recorder()))}
    first = drive(simulator_model(Recorder(), shape=()), 50, **options)
    act_as_a_later_release(monkeypatch)
    again = drive(simulator_model(likelihood := Recorder(), shape=()), 50, **options)
    np.testing.assert_array_equal(values(again, "x"), values(first, "x"))
    assert len(likelihood.seen) <= SPOT_CHECKS


@pytest.mark.parametrize("failure", [np.nan, -np.inf, -1e10])
def test_one_mended_region_among_several_is_noticed(path, failure):
    def model(radius):
        def log_likelihood(x):
            if x[1] < 0.5 or np.hypot(x[0] + 2, x[1] - 2) < radius:
                return failure
            return -0.5 * (x[0] ** 2 - 4) ** 2 / 0.2**2 - 0.5 * (x[1] - 2) ** 2 / 0.1**2

        with pm.Model() as model:
            x = pm.Normal("x", 0, 3, shape=2, initval=[1.0, 1.0])
            pm.Potential("p", black_box(log_likelihood, x))
        return model

    drive(model(0.8), 20, checkpoint=path)
    with pytest.raises(ValueError, match="log density has changed"):
        drive(model(0.0), 20, checkpoint=path)


def test_spot_checks_are_few_however_many_calls_fail():
    x = np.random.default_rng(0).normal(size=(50_000, 3))
    assert len(choose(x, np.where(x[:, 0] > 0, np.nan, x[:, 1]))) <= 105


def contents(path):
    checkpoint = Checkpoint(path, {"seed": 1})
    try:
        keys = [bytes([i]) * 16 for i in range(5)]
        results = [checkpoint.get_call(key, "f", []) for key in keys]
        found = checkpoint.header, checkpoint.calls("f"), results, checkpoint.records("")
        checkpoint.commit()
        return repr(found)
    finally:
        checkpoint.close()


def damaged_copies(whole, rng):
    """Cut a file short, and flip bits in SQLite's headers and wherever else it has data."""
    for size in (1, 15, 99, 100, 512, *range(2048, len(whole), 2048), len(whole) - 1):
        yield whole[:size]
    used = np.flatnonzero(np.frombuffer(whole, np.uint8))
    bits = [*range(16 * 8, 24 * 8), *range(100 * 8, 108 * 8)]
    for bit in [*bits, *8 * rng.choice(used, 500) + rng.integers(8, size=500)]:
        copy = bytearray(whole)
        copy[bit // 8] ^= 1 << bit % 8
        yield bytes(copy)


def small_file(path):
    checkpoint = Checkpoint(path, {"seed": 1})
    for i in range(5):
        checkpoint.put_call(bytes([i]) * 16, "f", Call([np.array(i / 3)], [np.array(i / 7)]), 0.0)
    checkpoint.put_record("draws/0", {"kept": 3}, [np.arange(3) / 3])
    checkpoint.close()
    return path.read_bytes()


def test_any_damage_is_refused_unless_it_changes_nothing(path):
    whole = small_file(path)
    expected, refusals = contents(path), 0
    for damaged in damaged_copies(whole, np.random.default_rng(0)):
        path.write_bytes(damaged)
        try:
            assert contents(path) == expected
        except ValueError as error:
            assert str(error).startswith("Cannot resume") and "damaged" in str(error)
            assert path.read_bytes() == damaged
            refusals += 1
    assert refusals > 400


def test_a_damaged_schema_is_refused_by_the_driver(path):
    drive(normal_model()[0], 10, checkpoint=path)
    content = bytearray(path.read_bytes())
    content[content.index(b"CREATE TABLE calls") + 8] ^= 128
    path.write_bytes(content)
    with pytest.raises(ValueError, match="Cannot resume"):
        drive(normal_model()[0], 10, checkpoint=path)
