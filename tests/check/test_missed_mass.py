"""What the fit misses, the check finds and weighs. Without the check, the same runs are wrong."""

import numpy as np
import pymc as pm
import pytest

from benchmarks import missed
from pymc_rdim import RejectionIndependenceMH, black_box, diagnose, fit_envelope
from pymc_rdim.fit import leads
from pymc_rdim.fit.envelope import LANDMARKS
from pymc_rdim.runs import fitted
from pymc_rdim.search.start import Start
from tests.support import assert_evidence, assert_mean, drive, run, values

slow = pytest.mark.slow
QUICK = ["twin", "outlier", "two_delays", "labels", "black_box", "laplace"]
SLOW = ["free_factor", "two_exponentials", "twin and integer", "square", "wide_and_narrow"]


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(fitted, "checked", lambda posterior, envelope, *rest: envelope)


def verdict(name):
    return missed.verdict(missed.CASES[name], drive(missed.CASES[name].build()))


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=slow) for name in SLOW)])
def test_missed_mass_is_sampled_with_its_weight_and_evidence(name):
    assert verdict(name) == "right"


def test_without_the_check_it_is_silently_missed(unchecked):
    assert verdict("black_box") == "silently wrong"


def test_noise_that_hides_mass_is_flagged_by_name():
    problem, *_ = diagnose(drive(missed.noise_that_grows_with_the_parameter())).problems
    assert "'x'" in problem and "more particles" in problem


def needle():
    """Half of the mass is where no search or scout would find it."""
    with pm.Model() as model:
        x = pm.Uniform("x", -5, 5, shape=6)
        wide, narrow = (pm.logp(pm.Normal.dist(*p), x).sum() for p in ((-2, 0.5), (3, 1e-4)))
        pm.Potential("y", pm.math.logaddexp(wide, narrow) + 6 * np.log(10))
    return model


def test_one_chains_initvals_reach_every_chain():
    with needle():
        step = RejectionIndependenceMH()
        assert (values(run(step, 100), "x") < 2).all()
        idata = run(step, initvals=[{"x": np.full(6, -2.0)}, {"x": np.full(6, 3.0)}])
    for chain in values(idata, "x"):
        assert_mean([chain[:, 0] > 2], 0.5)
    assert_evidence(idata, np.log(2))


def test_a_saved_envelope_is_checked(tmp_path):
    with missed.group_with_an_outlier() as model, pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitted, "checked", lambda posterior, envelope, *rest: envelope)
        (envelope := fit_envelope()).save(tmp_path / "one_mode.npz")
    assert (envelope.sample(500, rng=0)["x"][:, 0] > 5.11).mean() < 0.1
    idata = drive(model, envelope=tmp_path / "one_mode.npz")
    assert missed.verdict(missed.CASES["outlier"], idata) == "right"


def test_another_seed_sends_the_scouts_elsewhere_and_cores_change_nothing(monkeypatch):
    opinions, opinion_of = [], leads.second_opinion
    monkeypatch.setattr(
        leads, "second_opinion", lambda *a: opinions.append(opinion_of(*a)) or opinions[-1]
    )
    with missed.group_with_an_outlier():
        step, runs, ends = RejectionIndependenceMH(), [], []
        for seed, cores in ((1, 1), (1, 2), (2, 1)):
            opinions.clear()
            runs.append(values(run(step, 50, random_seed=seed, cores=cores), "x"))
            ends.append(opinions[0].arrived.x[LANDMARKS:])
    np.testing.assert_array_equal(runs[0], runs[1])
    np.testing.assert_array_equal(ends[0], ends[1])
    assert not np.isin(ends[2], ends[0]).any()


def test_each_value_of_an_integer_may_have_a_mode_of_its_own():
    with pm.Model() as model:
        counts = pm.Multinomial("counts", 4, [0.03, 0.47, 0.5])
        pm.Normal("x", 30.0 * (counts[0] > 0), 0.05, shape=2)
    with pytest.MonkeyPatch.context() as patch:
        # The fit is kept to the mode at the initial point.
        patch.setattr(fitted, "Start", lambda x, *_: Start(x, is_local=True))
        idata = drive(model)
    assert_mean(values(idata, "counts")[..., 0] > 0, 1 - 0.97**4)
    assert_evidence(idata, 0.0)


@slow
def test_a_subjects_distant_second_mode():
    def solve(effect):
        # The first datum is also explained far out, where the prior has a second, small mode.
        return np.minimum(np.abs(effect), np.abs(effect - 6))

    y = np.r_[0.0, np.linspace(0.05, 0.4, 7)]
    with pm.Model() as model:
        weights = np.column_stack([1 - (share := np.r_[0.3, np.full(7, 1e-9)]), share])
        centre = pm.Normal("centre", 0, 0.01)
        effect = pm.NormalMixture("effect", weights, centre + np.array([0, 6]), 0.5, shape=8)
        pm.Normal("y", black_box(solve, effect, signature="()->()"), 0.5, observed=y)
    idata = drive(model, 500)
    assert diagnose(idata).ok
    assert_mean(values(idata, "effect")[..., 0] > 3, 0.3)


@slow
def test_a_hierarchys_high_and_narrow_places_get_no_local_fit(monkeypatch):
    def refuse(*_):
        raise AssertionError("A lead was fitted.")

    monkeypatch.setattr(leads, "local_candidate", refuse)
    rng = np.random.default_rng(0)
    caught = rng.binomial(5, 1 / (1 + np.exp(1 - rng.normal(size=150)))) * (rng.random(150) < 0.4)
    with pm.Model() as model:
        logits = pm.Logistic("mean") + pm.Uniform("sd", 0, 5) * pm.Normal("z", shape=150)
        pm.ZeroInflatedBinomial(
            "y", pm.Uniform("psi"), 5, pm.math.invlogit(logits), observed=caught
        )
    assert diagnose(drive(model, 300)).ok
