"""A first mixture from walkers, and how many trials it takes to improve on one."""

import numpy as np

from pymc_rdim.densities.defensive import DefensiveMixture
from pymc_rdim.densities.family import WeightedSample
from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.densities.student.fit import fit_student, student_mixture
from pymc_rdim.densities.triangular.fit import by_influence
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array

USELESS_EFFICIENCY = 0.03  # With fewer effective draws for each trial, a density is no start.
# A refit needs this many trials, and more for each coordinate and for each of the first few modes.
BASE_TRIALS, TRIALS_PER_COORDINATE, TRIALS_PER_MODE, COUNTED_MODES = 300, 40, 150, 8
SPARE_SECONDS, SPARE_TRIALS = 0.004, 2000  # A cheap model's first round has up to this many more.
LEAST_PARTS, WALKERS_PER_PART = 6, 300
WIDENING, MOST_DF = 1.2, 6.0  # Walkers are correlated, so they understate the tails.


def least_round(posterior: Posterior, mixture: DefensiveMixture) -> int:
    """Return the fewest trials from which a mixture can be improved."""
    modes = min(len(mixture.modes.components), COUNTED_MODES)
    return BASE_TRIALS + TRIALS_PER_COORDINATE * posterior.size + TRIALS_PER_MODE * modes


def first_round(posterior: Posterior, mixture: DefensiveMixture) -> int:
    """Return how many trials a first round draws."""
    least = least_round(posterior, mixture)
    return posterior.affordable(SPARE_SECONDS, least, least + SPARE_TRIALS)


def one_mode(x: Array) -> Mixture:
    """Fit one Student-t to walkers."""
    return Mixture.of([(1.0, fit_student(x, np.full(len(x), 1 / len(x))))])


def fit_to_walkers(posterior: Posterior, x: Array, modes: Mixture) -> Mixture:
    """Mix a Student-t mixture and triangular maps, in equal shares."""
    most_parts = max(LEAST_PARTS, len(x) // WALKERS_PER_PART)
    sample = WeightedSample(posterior, modes, x, np.full(len(x), 1 / len(x)), most_parts)
    students = [t.widened(WIDENING, min(t.df, MOST_DF)) for t in student_mixture(sample)]
    return Mixture.of(
        (1 / len(family), part) for family in (students, by_influence(sample)) for part in family
    )
