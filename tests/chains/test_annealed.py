"""Annealed trials leave π unchanged, alone or cycled with other moves, and are unbiased."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_rdim import fit_envelope, log_marginal_likelihood
from pymc_rdim.densities.conditioned import Conditioned, FixedGaussian
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.exact import paths
from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.hybrid import HybridChain
from pymc_rdim.exact.kernels import hamiltonian, rejection
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.settings import LocalMove, Path
from pymc_rdim.model.posterior import as_problem
from pymc_rdim.model.target import Target
from tests.support import ALPHA, SIGMAS, assert_evidence, drive, values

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
def problem(model):
    return as_problem(Target(model, model.value_vars))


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
    return residual(z)[0]


@pytest.fixture(params=[True, False])
def is_correct(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(hamiltonian, "anneal_back", weight_of_the_end_point)
    return request.param


def test_invariance_alone(problem, is_correct):
    rng = np.random.default_rng(0)
    x = exact(rng)
    current = problem.log_density(x) - paths.weigh(problem, DENSITY, PATH, x, rng)
    new, log_h = paths.propose(problem, DENSITY, PATH, rng, 8 * COUNT)
    log_weights = problem.log_density(new) - log_h
    kept = np.flatnonzero(rejection.is_kept(log_weights, -rng.standard_exponential(len(new))))
    for rows in kept[: 3 * COUNT].reshape(3, COUNT):
        accepted, _ = rejection.transition(
            current, log_weights[rows], -rng.standard_exponential(COUNT)
        )
        x, current = (
            np.where(accepted[:, None], new[rows], x),
            np.where(accepted, log_weights[rows], current),
        )
    assert (p_value(x, rng) > ALPHA) == is_correct


@pytest.mark.parametrize("partner", ["local steps", "local move"])
def test_invariance_cycled_with_another_move(problem, envelope, partner, is_correct):
    rng = np.random.default_rng(0)
    if partner == "local steps":
        envelope = replace(envelope, path=replace(PATH, local_steps=2, stride=np.eye(1)))
    else:
        frame = Ellipsoid.upright(np.zeros(3), np.ones(3))
        envelope = replace(envelope, move=LocalMove(exact(rng)[:64], frame, 0.5, 0.4, 0.8))
    chain, x = HybridChain(problem, envelope, rng, 256), exact(rng)
    walkers = Walkers(x, problem.log_density(x))
    for _ in range(3):
        walkers, _ = chain._cycle(walkers)
    assert (p_value(walkers.x, rng) > ALPHA) == is_correct


@pytest.mark.parametrize("is_right", [True, False])
def test_the_mean_weight_is_the_evidence(problem, is_right, monkeypatch):
    if not is_right:
        # Every step is taken, with no test.
        monkeypatch.setattr(hamiltonian.involutive, "transition", lambda r, *_: (r == r, r))
    wide = replace(DENSITY, conditional=FixedGaussian(replace(FRAME, scale=np.full(2, 2.5))))
    x, log_h = paths.propose(problem, wide, Path(6, 1.0), np.random.default_rng(0), 4 * COUNT)
    weights = np.exp(np.fmax(problem.log_density(x) - log_h, -np.inf))
    assert (abs(weights.mean() - 1) < SIGMAS * stats.sem(weights)) == is_right


def test_a_cycled_chain_gives_the_evidence_from_an_envelope_with_light_tails(model, envelope):
    cycled = replace(envelope, path=replace(PATH, local_steps=6, stride=np.eye(1)), log_c=0.5)
    idata = drive(model, 2000, envelope=cycled)
    assert (values(idata, "rdim_path_length") == PATH.steps).all()
    assert_evidence(idata, 0.0)
    assert log_marginal_likelihood(idata).mcse > 0.003
