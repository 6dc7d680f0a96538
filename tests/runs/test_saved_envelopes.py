"""A saved envelope is used as it is only for the same model and data."""

from functools import partial
from unittest import mock

import numpy as np
import pymc as pm
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.tensor.elemwise import Elemwise

from pymc_rdim import black_box, fit_envelope
from pymc_rdim.model.target import Target
from pymc_rdim.runs.identity import model_digest
from pymc_rdim.search.walkers.tempering import temper_from_prior
from tests.support import assert_evidence, assert_mean, drive, scale_model, simulator_model, values


def two_roots(noise=30.0, wall=-np.inf, wrapped=False):
    """Unless the noise is small or there is a wall, half of the mass has x < 0."""
    with pm.Model() as model:
        x = pm.Normal("x", 0, 3, initval=1.0)
        pm.Normal("u", shape=2)
        pm.Normal("y", x**2, 0.2, observed=4.0)
        pm.Normal("z", x, pm.Data("noise", noise), observed=0.0 if noise > 1 else 2.0)
        if wrapped:
            pm.Potential("wall", black_box(lambda x: 0.0 if x > wall else -np.inf, x))
        else:
            pm.Potential("wall", pt.switch(x > wall, 0, -np.inf))
    return model


@pytest.mark.parametrize(
    "old", [{"noise": 0.3}, {"wall": 0.0}, {"wall": 0.0, "wrapped": True}], ids=str
)
def test_a_mode_that_the_old_model_lacked_is_found(old):
    envelope = fit_envelope(model=two_roots(**old))
    idata = drive(two_roots(wrapped="wrapped" in old), envelope=envelope)
    assert_mean(values(idata, "x") < 0, 0.5)


def test_the_same_graph_built_again_is_not_fitted_again():
    envelope = fit_envelope(model=scale_model())
    idata = drive(scale_model(), 1, chains=1, envelope=envelope)
    assert idata.sample_stats.attrs["evaluations"] < envelope.report.evaluations / 4
    assert values(idata, "rdim_log_c")[0, 0] == envelope.log_c


def twin_peaks(x, radius):
    """Two equal modes, of which the left one fails within a radius."""
    if np.hypot(x[0] + 2, x[1] - 1) < radius:
        return np.nan
    return -0.5 * ((x[0] ** 2 - 4) / 0.2) ** 2 - 0.5 * ((x[1] - 1) / 0.1) ** 2


def test_a_mode_that_a_mended_function_reveals_is_found():
    def model(radius):
        with pm.Model() as model:
            x = pm.Normal("x", 0, 3, shape=2, initval=[1.0, 1.0])
            pm.Potential("p", black_box(partial(twin_peaks, radius=radius), x))
        return model

    idata = drive(model(0.0), 500, envelope=fit_envelope(model=model(0.8), rng=0))
    assert_mean(values(idata, "x")[..., 0] < 0, 0.5)
    assert_evidence(idata, -7.081, known_error=0.002)


def digest_of(graph):
    with pm.Model() as model:
        pm.Normal("y", graph(pm.Normal("x", shape=(3, 3))), observed=0.0)
    return model_digest(Target(model, model.value_vars))


def scanned(x, step=lambda a, b: a - b / 2, taps=(-3, -1)):
    return pytensor.scan(step, outputs_info=[{"initial": x[0], "taps": taps}], n_steps=5)[0][-1]


def wrapped(x, function):
    a, b = pt.matrix(), pt.matrix()
    return OpFromGraph([a, b], [function(a, b)])(x, x.T**2)[0, 1]


def fused(x, function):
    a, b = ps.float64(), ps.float64()
    return Elemwise(ps.Composite([a, b], [function(a, b)]))(x, x.T**2)[0, 1]


PAIRS = {
    "taps": (scanned, partial(scanned, taps=(-3, -2))),
    "a scan's arguments": (scanned, partial(scanned, step=lambda b, a: a - b / 2)),
    "a scan's constant": (scanned, partial(scanned, step=lambda a, b: a - b / 3)),
    "inner graph": [partial(wrapped, function=f) for f in (lambda a, b: a - b, lambda b, a: a - b)],
    "scalar graph": [partial(fused, function=f) for f in (lambda a, b: a - b, lambda b, a: a - b)],
    "axis of an increment": (lambda x: x[0].inc(1.0).prod(), lambda x: x[:, 0].inc(1.0).prod()),
    "axis of a sort": (lambda x: x.sort(0)[0, 1], lambda x: x.sort(1)[0, 1]),
    "axis of a cumsum": (lambda x: x.cumsum(0).prod(), lambda x: x.cumsum(1).prod()),
    "side of a search": [
        lambda x, side=side: x[0, pt.searchsorted(np.arange(2.0), x[1, 1].round(), side)]
        for side in ("left", "right")
    ],
    "triangle": [
        lambda x, lower=lower: pt.linalg.solve_triangular(pt.exp(x), x[0], lower=lower)[1]
        for lower in (True, False)
    ],
}


@pytest.mark.filterwarnings("ignore:Scan return signature")
@pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)
def test_the_hash_sees_what_an_ops_name_leaves_out(pair):
    one, other = pair
    assert "" != digest_of(one) == digest_of(one) != digest_of(other)


def test_the_users_code_has_no_hash():
    class Halved(ps.UnaryScalarOp):
        def output_types(self, types):
            return [ps.float64]

        def impl(self, x):
            return x / 2

    assert digest_of(lambda x: Elemwise(Halved())(x).sum()) == ""
    assert digest_of(lambda x: black_box(np.sum, x)) == ""


@pytest.mark.slow
def test_a_head_start_makes_what_follows_the_search_cheaper():
    def banana(shift, calls):
        def log_likelihood(x):
            calls.append(x)
            return -8 * (x[1] - x[0] ** 2 / 2 + shift) ** 2

        return simulator_model(log_likelihood)

    def spent(start, seed):
        def tempered(*args):
            walkers = temper_from_prior(*args)
            calls.clear()
            return walkers

        calls = []
        with mock.patch("pymc_rdim.search.findings.temper_from_prior", tempered):
            drive(banana(2.05, calls), 1, envelope=start, random_seed=seed)
        return len(calls)

    envelope = fit_envelope(model=banana(2.0, []), rng=0)
    helped, alone = (sum(spent(start, seed) for seed in range(3)) for start in (envelope, None))
    assert helped < 0.8 * alone
