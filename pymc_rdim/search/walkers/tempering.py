"""Moving a population through powers of π (Del Moral, Doucet and Jasra, 2006).

At the power β the target is π^β, times the rough prior to the power 1 − β while β is under one.
Each stage goes as far as leaves half of the walkers effective, resamples them, and moves them.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pymc_rdim.budgets import Allowance
from pymc_rdim.densities.student.fit import fit_mixture, fit_student
from pymc_rdim.exact.moves import Walkers, metropolis
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.tuner import Tuner
from pymc_rdim.numerics import Array, Rng, effective_size, flattened, resample
from pymc_rdim.stages import announce

STAGES = 60
HURRIED_STAGES = 10  # The last of these take longer strides, so that the schedule always ends.
WALKERS = Allowance(0.004, 600, 2000)
# But no more than a base, which is lower if calls are costly, and so many for each coordinate.
BASE_WALKERS, COSTLY_BASE_WALKERS, WALKERS_PER_COORDINATE = 600, 200, 25
LEAST_SWEEPS, MOST_SWEEPS = 4, 24  # In a stage. Random steps need more among more coordinates,
HAMILTONIAN_SWEEPS = 2  # and trajectories do not.
FEW_WALKERS = 10  # With fewer effective ones, the population has collapsed.
WALKERS_TO_FIT = 3  # For each coordinate, before a mixture is fitted to them.
MIXTURE_PARTS, NEGLIGIBLE_WEIGHT = 4, 1e-3


def temper_from_prior(posterior: Posterior, seeds: Array, rng: Rng) -> Walkers:
    """Return rough draws from π; ``seeds`` are points known to have positive density."""
    announce("tempering")
    size, prior = posterior.size, posterior.rough_prior
    base = COSTLY_BASE_WALKERS if posterior.is_costly else BASE_WALKERS
    x = prior.sample(rng, min(WALKERS.at(posterior.cost), base + WALKERS_PER_COORDINATE * size))
    # Integers that constrain each other are seldom possible unless they were drawn together.
    drawn = prior.draws if posterior.has_integers and prior.draws is not None else x[:0]
    walkers = Walkers.at(posterior, posterior.space.rounded(np.concatenate([x, seeds, drawn])))
    sweeps = posterior.affordable_batches(LEAST_SWEEPS, min(LEAST_SWEEPS + size // 2, MOST_SWEEPS))
    *_, last = temper(posterior, walkers, (0, 1), sweeps, rng)
    return last


def temper(
    posterior: Posterior, walkers: Walkers, powers: tuple[float, float], sweeps: int, rng: Rng
) -> Iterator[Walkers]:
    """Yield the population at each stage on the way from one power to another."""
    (power, goal), tuner = powers, None
    for remaining in range(STAGES - 1, -1, -1):
        log_prior = posterior.rough_prior.log_density(walkers.x) if min(powers) < 1 else 0
        gain = (goal - power) * (walkers.logp - log_prior)
        effective = np.isfinite(gain).sum() * min(remaining / HURRIED_STAGES, 0.5)
        weights, share = flattened(gain, effective)
        power = goal if share == 1 else power + share * (goal - power)
        target, old = _Tempered(posterior, power), walkers.x
        walkers = target.entered(walkers.take(resample(weights, len(weights), rng)))
        distinct = effective_size(weights)
        if distinct > WALKERS_TO_FIT * posterior.size + FEW_WALKERS:
            walkers = _redistributed(target.posterior, walkers, old, weights, rng)
        population = old if distinct < FEW_WALKERS else walkers.x
        frame = fit_student(population[::2], steps=1).frame
        tuner = tuner or Tuner(posterior, population, frame)
        tuner.refit(population, frame)
        count = HAMILTONIAN_SWEEPS if tuner.is_hamiltonian else sweeps
        count *= 2 if share == 1 or distinct < FEW_WALKERS else 1
        walkers = target.left(tuner.run(target.posterior, walkers, count, rng))
        yield walkers
        if share == 1:
            return


class _Tempered:
    """The target at one power, and the conversion of walkers' log densities to it and back."""

    def __init__(self, posterior: Posterior, power: float) -> None:
        self._whole, self._power, self._rest = posterior, power, max(1 - power, 0)
        self.posterior = replace(posterior, evaluate=self._evaluate, differentiate=self._both)

    def _prior_part(self, x: Array) -> Array | float:
        return self._rest * self._whole.rough_prior.log_density(x) if self._rest else 0.0

    def _evaluate(self, x: Array) -> Array:
        return self.entered(Walkers.at(self._whole, x)).logp

    def _both(self, x: Array) -> tuple[Array, Array]:
        logp, gradient = self._whole.value_and_gradient(x)
        gradient = self._power * gradient + self._rest * self._whole.rough_prior.gradient(x)
        return self.entered(Walkers(x, logp)).logp, gradient

    def entered(self, walkers: Walkers) -> Walkers:
        return Walkers(walkers.x, self._power * walkers.logp + self._prior_part(walkers.x))

    def left(self, walkers: Walkers) -> Walkers:
        return Walkers(walkers.x, (walkers.logp - self._prior_part(walkers.x)) / self._power)


def _redistributed(
    posterior: Posterior, walkers: Walkers, x: Array, weights: Array, rng: Rng
) -> Walkers:
    """Offer draws from a fit to the weighted population, as local moves cannot change modes."""
    kept = weights > NEGLIGIBLE_WEIGHT / len(x)
    fitted = fit_mixture(x[kept], weights[kept], most=MIXTURE_PARTS, sweeps=1)
    for _ in range(2):
        new = fitted.sample(rng, len(x))
        correction = fitted.log_density(walkers.x) - fitted.log_density(new)
        walkers, _ = metropolis(posterior, walkers, new, correction, rng)
    return walkers
