"""Annealed trials leave π unchanged, alone or cycled with other moves, and are unbiased."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_rdim import fit_envelope, log_marginal_likelihood
from pymc_rdim.densities.conditioned import Conditioned, FixedGaussian
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.kernels import hamiltonian, rejection
from pymc_rdim.exact.moves import LocalMove, Walkers
from pymc_rdim.exact.paths import FieldMove
from pymc_rdim.exact.proposals import Path
from tests.support import ALPHA, SIGMAS, assert_evidence, drive, posterior_of, values

COUNT = 20_000
FRAME = Ellipsoid.upright(np.array([0.8, 0.8]), np.array([0.6, 0.6]))
# Too narrow, and out of place, so that every correction matters.
DENSITY = Conditioned(
    np.array([0]), np.array([1, 2]), StudentT(np.full(1, 0.5), np.eye(1), 4.0), FixedGaussian(FRAME)
)
PATH = Path(4, 0.8)


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        pm.Gumbel("x", pm.Normal("m") / 2, 1, shape=2)
    return model


@pytest.fixture(scope="module")
def posterior(model):
    return posterior_of(model)


@pytest.fixture(scope="module")
def envelope(model):
    return replace(fit_envelope(model=model), density=DENSITY, log_c=0.0, path=PATH)


def exact(rng):
    m = rng.normal(size=(COUNT, 1))
    return np.hstack([m, rng.gumbel(m / 2, 1, (COUNT, 2))])


def p_value(x, rng):
    return 3 * stats.ks_2samp(x, exact(rng), method="asymp").pvalue.min()


def weight_of_the_end_point(residual, z, steps, step_size, rng):
    """The classic fault: a state is weighed as a point, though trials are weighed as paths."""
    r = residual(z)[0]
    return hamiltonian.Annealed(z, r, r, np.ones(len(z)))


@pytest.fixture(params=[True, False])
def is_correct(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(hamiltonian, "anneal_back", weight_of_the_end_point)
    return request.param


def test_invariance_alone(posterior, is_correct):
    rng = np.random.default_rng(0)
    x, trials = exact(rng), DENSITY.proposal(posterior, PATH)
    current = posterior.log_density(x) - trials.weigh(rng, x)
    new, log_h = trials.draw(rng, 8 * COUNT)
    log_weights = posterior.log_density(new) - log_h
    kept = np.flatnonzero(rejection.is_kept(log_weights, 0.0, -rng.standard_exponential(len(new))))
    for rows in kept[: 3 * COUNT].reshape(3, COUNT):
        accepted, _ = rejection.transition(
            current, log_weights[rows], 0.0, -rng.standard_exponential(COUNT)
        )
        x, current = (
            np.where(accepted[:, None], new[rows], x),
            np.where(accepted, log_weights[rows], current),
        )
    assert (p_value(x, rng) > ALPHA) == is_correct


@pytest.mark.parametrize("partner", ["local steps", "local move"])
def test_invariance_cycled_with_another_move(posterior, envelope, partner, is_correct):
    rng = np.random.default_rng(0)
    if partner == "local steps":
        move = FieldMove(2, PATH.step_size, np.eye(1)).bound(DENSITY)
    else:
        frame = Ellipsoid.upright(np.zeros(3), np.ones(3))
        move = LocalMove(exact(rng)[:64], frame, 0.5, 0.4, 0.8)
    chain, x = envelope.chain(posterior, rng, 256), exact(rng)
    walkers = Walkers(x, posterior.log_density(x))
    for _ in range(3):
        walkers, _ = chain.cycle(move, walkers)
    assert (p_value(walkers.x, rng) > ALPHA) == is_correct


@pytest.mark.parametrize("is_right", [True, False])
def test_the_mean_weight_is_the_evidence(posterior, is_right, monkeypatch):
    if not is_right:
        # Every step is taken, with no test.
        monkeypatch.setattr(hamiltonian.involutive, "transition", lambda r, *_: (r == r, r))
    wide = replace(DENSITY, conditional=FixedGaussian(replace(FRAME, scale=np.full(2, 2.5))))
    x, log_h = wide.proposal(posterior, Path(6, 1.0)).draw(np.random.default_rng(0), 4 * COUNT)
    weights = np.exp(np.fmax(posterior.log_density(x) - log_h, -np.inf))
    assert (abs(weights.mean() - 1) < SIGMAS * stats.sem(weights)) == is_right


def test_a_cycled_chain_gives_the_evidence_from_an_envelope_with_light_tails(model, envelope):
    cycled = replace(envelope, move=FieldMove(6, PATH.step_size, np.eye(1)), log_c=0.5)
    idata = drive(model, 2000, envelope=cycled)
    assert (values(idata, "rdim_path_length") == PATH.steps).all()
    assert_evidence(idata, 0.0)
    assert log_marginal_likelihood(idata).mcse > 0.003
