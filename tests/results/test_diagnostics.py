from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from arviz_stats.base import array_stats
from scipy import stats

from pymc_rdim import RejectionIndependenceMH, diagnose, plot_envelope, plot_weights
from pymc_rdim.results.problems import stays
from pymc_rdim.results.statistics import group
from tests.results.draws import as_run
from tests.support import drive, run, scale_model, simulator_model, values


def test_stays_do_not_run_across_chains():
    assert stays(np.array([[1, 0, 0, 1, 0], [0, 0, 1, 1, 1]])).tolist() == [3, 2, 2, 1, 1, 1]


def test_the_table_of_a_good_run():
    idata = drive(scale_model())
    diagnosis = diagnose(idata)
    assert diagnosis.ok and diagnosis.problems == []
    assert diagnosis.summary["inner acceptance"] == [
        pytest.approx(1 / values(idata, "rdim_n_trials").mean())
    ]
    for label in (
        "proposals accepted",
        "under the envelope",
        "Pareto k",
        "longest stay",
        "regenerations",
        "NaN",
        "unreached",
    ):
        assert label in str(diagnosis)


@pytest.mark.parametrize("envelope", [stats.norm(0, 1), stats.t(3, 0, 0.05)])
def test_light_tails_are_flagged_however_the_chain_looks(envelope):
    with pm.Model():
        pm.Cauchy("x", 0, 1)
        assert not diagnose(drive(envelope=envelope)).ok


def test_mostly_nan_is_flagged():
    model = simulator_model(lambda x: 0.0 if x[0] > 2 else np.nan)
    assert "NaN" in diagnose(drive(model, 100, envelope=stats.norm(0, 4))).problems[0]


def test_plots_use_names_and_coords():
    with pm.Model(coords={"city": ["Oslo", "Rome", "Lima"]}):
        pm.Normal("mu", dims="city")
        pm.HalfNormal("sigma")
        step = RejectionIndependenceMH()
        idata = run(step, 200)
    axes = plot_envelope(idata, step, coords={"city": ["Rome", "Lima"]})
    assert [ax.get_xlabel() for ax in axes[-1]] == ["mu[Rome]", "mu[Lima]", "sigma"]
    trials, _, undominated = (dots.get_offsets() for dots in axes[-1, 0].collections)
    assert trials[:, 1].min() > 0
    assert len(undominated) == (~values(idata, "rdim_dominated")).sum()
    np.testing.assert_array_equal(
        plot_weights(idata)[0, 0].lines[1].get_ydata(), values(idata, "rdim_log_weight")[1]
    )
    with pytest.raises(ValueError, match="Cannot plot 'nu'"):
        plot_envelope(idata, step, var_names="nu")
    plt.close("all")


@pytest.fixture(scope="module")
def good():
    return drive(scale_model())


def altered(idata, posterior=None, **statistics):
    """Return a run with other draws, or with some statistics replaced."""
    stats = group(idata, "sample_stats").copy(deep=True)
    for name, value in statistics.items():
        stats[name] = ("chain", "draw"), np.broadcast_to(value, (4, 1000)).copy()
    draws = as_run(**posterior).posterior if posterior else group(idata, "posterior")
    return SimpleNamespace(posterior=draws, sample_stats=stats)


def with_stays(idata, *lengths):
    """Hold the first chains, one for each length, at a point with a high sigma."""
    names = "mu", "sigma", "rdim_accepted", "rdim_log_weight"
    mu, sigma, accepted, weights = (values(idata, name).copy() for name in names)
    for chain, length in enumerate(lengths):
        held = chain, slice(500, 500 + length)
        mu[held], sigma[held], weights[held], accepted[held] = 0.5, 9.0, np.log(length), False
        accepted[chain, 500] = True
    draws = {"mu": mu, "sigma": sigma}
    return altered(idata, draws, rdim_accepted=accepted, rdim_log_weight=weights)


def test_one_long_stay_is_a_caution_and_more_are_a_problem(good):
    assert diagnose(good).trusted == {"means": True, "tails": True, "evidence": True}
    once = diagnose(with_stays(good, 40))
    assert once.ok and once.trusted == {"means": True, "tails": False, "evidence": True}
    assert "high sigma" in once.notes[0]
    for lengths in [(40, 40), (150,)]:
        worse = diagnose(with_stays(good, *lengths))
        (problem,) = worse.problems
        assert "high sigma" in problem and not any(worse.trusted.values())


@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"rdim_path_length": 8},
        {"rdim_walk_acceptance": 0.8},
        {"rdim_walk_acceptance": 0.8, "rdim_unreached_mass": np.nan},
    ],
)
def test_one_bad_coordinate_among_many_is_found_in_any_kind_of_run(good, kind):
    x = np.random.default_rng(0).normal(size=(4, 1000, 300))
    assert diagnose(altered(good, {"x": x}, **kind)).ok
    slow, apart = x.copy(), x.copy()
    slow[..., 123] = x[:, :50, 123].repeat(20, axis=1)
    apart[0, :, 123] *= 3
    for draws in (slow, apart):
        diagnosis = diagnose(altered(good, {"x": draws}, **kind))
        (problem,) = diagnosis.problems
        assert "x[123]" in problem and not diagnosis.trusted["tails"]
        assert diagnosis.trusted["evidence"] == ("rdim_walk_acceptance" not in kind)
        assert diagnosis.ess["x[123]"] == array_stats.ess(draws[..., 123])


@pytest.mark.parametrize("centred", [True, False])
def test_advice_is_given_once_and_only_if_it_applies(centred):
    with pm.Model():
        tau = pm.LogNormal("tau", 0, 0.2)
        pm.Normal("theta", 0, tau if centred else 1, shape=2)
        idata = drive()
    report = str(diagnose(altered(idata, rdim_unreached_mass=0.1, rdim_diverging=True)))
    report = " ".join(report.split())
    assert report.startswith("Do not rely on the means, the tails or the evidence.")
    assert report.count("NUTS") == 1 and "envelope=" not in report
    assert report.count("Non-centre 'theta'") == report.count("Non-centre") == centred


def test_modes_have_their_probabilities_and_locations(good):
    rng = np.random.default_rng(0)
    which = rng.choice(3, (4, 1000), p=[0.7, 0.25, 0.05])
    centres = np.array([[0, 0], [9, 0], [0, -12]])
    x = centres[which] + rng.normal(size=(4, 1000, 2))
    diagnosis = diagnose(altered(good, {"x": x, "noise": rng.normal(size=(4, 1000, 50))}))
    shares = np.bincount(which.ravel()) / which.size
    np.testing.assert_allclose(diagnosis.modes["probability"], shares, atol=1e-3)
    np.testing.assert_allclose(diagnosis.modes[["x[0]", "x[1]"]], centres, atol=4.5 / 200**0.5)
    assert "3 modes" in str(diagnosis) and "<th>x[1]</th>" in diagnosis._repr_html_()
    # Two parallel ridges, which overlap in both coordinates.
    along, across = 20 * rng.normal(size=(4, 1000)), x[..., 1]
    assert len(diagnose(altered(good, {"a": along, "b": along + across})).modes) == 2


def test_awkward_shapes_are_one_mode(good):
    rng, size = np.random.default_rng(0), (4, 1000)
    angle, radius = rng.uniform(0, 2 * np.pi, size), rng.normal(1, 0.002, size)
    draws = {
        "ring": np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=2),
        "heavy": rng.standard_cauchy(size),
        "flat": rng.uniform(size=(*size, 5)),
        "skewed": rng.lognormal(0, 3, size),
        "count": rng.poisson(0.5, size),
        "constant": np.ones(size),
        "undefined": np.full(size, np.nan),
    }
    diagnosis = diagnose(altered(good, draws))
    assert diagnosis.ok and diagnosis.modes["probability"].tolist() == [1]


@pytest.mark.parametrize(
    ("noise", "advice"), [(1.84, "4.0 times as many"), (0.46, "4.0 times fewer"), (1.0, "right")]
)
def test_noise_says_how_many_particles_would_pay(good, noise, advice):
    assert advice in diagnose(altered(good, rdim_noise=noise)).notes[0]


def test_the_plot_needs_no_second_fit_and_shows_the_worst_coordinate():
    with pm.Model():
        pm.Normal("x", shape=9)
        idata = drive(envelope=stats.norm(0, [1] * 8 + [3]))
    axes = plot_envelope(idata)
    assert axes[-1, -1].get_xlabel() == "x[8]"
    assert "6 worst fitted of 9" in axes[0, 0].figure.get_suptitle()
    with pytest.raises(TypeError, match="a copy or a saved run"):
        plot_envelope(idata.copy())
    plt.close("all")
