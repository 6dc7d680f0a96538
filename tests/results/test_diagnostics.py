import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_rdim import RejectionIndependenceMH, diagnose, plot_envelope, plot_weights
from pymc_rdim.results.problems import stays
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
