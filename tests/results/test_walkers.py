"""Hybrid chains, simulated as they are recorded: walker after walker, in blocks."""

from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr
from scipy import signal

from pymc_rdim import diagnose, log_marginal_likelihood
from pymc_rdim.results.draws import PosteriorGroup
from pymc_rdim.results.statistics import REJECTION

BLOCK = 1008
SELECTIONS = {
    "whole": {},
    "thinned": {"draw": slice(None, None, 10)},
    "sliced": {"draw": slice(1234, 8765)},
    "one chain": {"chain": 0},
}


def simulated(walkers, draws=10_000, time=3.0, shift=0.0, stretch=0.0, seed=0, size=3, chains=4):
    """Return a run of AR(1) walkers. In x[1], the odd ones keep a shift or a stretch for ever."""
    rng, correlation = np.random.default_rng(seed), (time - 1) / (time + 1)
    blocks, length = draws // BLOCK + 1, BLOCK // walkers
    noise = rng.normal(size=(chains, walkers, blocks * length, size))
    noise[:, :, 1:] *= np.sqrt(1 - correlation**2)
    x = signal.lfilter([1], [1, -correlation], noise, axis=2)
    x[:, 1::2, :, 1] = shift + (1 + stretch) * x[:, 1::2, :, 1]
    x = x.reshape(chains, walkers, blocks, length, size).swapaxes(1, 2).reshape(chains, -1, size)
    given = {
        "rdim_walker": np.arange(draws) // length % walkers,
        "rdim_walk_acceptance": 0.8,
        "rdim_log_weight": rng.random((chains, draws)),
        "rdim_n_trials": 1,
        "rdim_accepted": True,
        "rdim_whole_model": True,
        "rdim_search_complete": True,
    }
    dims, coords = ("chain", "draw"), {"chain": range(chains), "draw": range(draws)}
    stats = {
        name: (dims, np.full((chains, draws), given.get(name, 0), kind))
        for name, kind in REJECTION.items()
    }
    posterior = xr.Dataset({"x": ((*dims, "x_0"), x[:, :draws])}, coords)
    return SimpleNamespace(posterior=posterior, sample_stats=xr.Dataset(stats, coords))


def selected(run, selection):
    return SimpleNamespace(**{name: group.isel(selection) for name, group in vars(run).items()})


@pytest.mark.parametrize("selection", SELECTIONS.values(), ids=SELECTIONS)
@pytest.mark.parametrize("walkers", [4, 16, 48])
def test_walkers_that_never_mix_are_flagged_and_sound_ones_are_not(walkers, selection):
    sound = diagnose(selected(simulated(walkers), selection))
    assert sound.ok and all(sound.trusted.values())
    for fault in ({"shift": 2.0}, {"stretch": 3.0}):
        run = selected(simulated(walkers, **fault), selection)
        diagnosis = diagnose(run)
        assert "x[1]" in diagnosis.problems[0] and not any(diagnosis.trusted.values())
        assert not log_marginal_likelihood(run).reliable


@pytest.mark.parametrize("draws", [100, 1000, 40_000])
def test_they_are_flagged_at_any_length(draws):
    assert not diagnose(simulated(48, draws, shift=3.0)).ok


def test_one_lost_walker_is_enough():
    run = simulated(16)
    run.posterior["x"][0, run.sample_stats["rdim_walker"][0] == 5, 2] += 4
    assert PosteriorGroup(run).unmixed == ["x[2]"]


@pytest.mark.parametrize(
    ("walkers", "draws", "time"), [(4, 1000, 10), (16, 1000, 10), (48, 1000, 6), (16, 10_000, 80)]
)
def test_slow_walkers_among_many_coordinates_raise_no_false_alarm(walkers, draws, time):
    for seed in range(5):
        run = simulated(walkers, draws, time, seed=seed, size=20)
        x = run.posterior["x"]
        run.posterior = run.posterior.assign(skewed=np.exp(3 * x), rare=x > 2.5)
        assert PosteriorGroup(run).unmixed == []


def test_a_run_from_before_walkers_were_recorded_is_judged_as_a_whole():
    run = simulated(16, 2000)
    run.sample_stats = run.sample_stats.drop_vars("rdim_walker")
    assert diagnose(run).ok
