"""A target as a `Posterior`: all that the fit and the chain know of the model."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pymc_rdim.budgets import MOST_HYPERPARAMETERS
from pymc_rdim.errors import ModelError
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.model.evaluation.rounding import Unrounded
from pymc_rdim.model.priors.kinds import is_hierarchical
from pymc_rdim.model.priors.rough_prior import prior_draws, rough_prior
from pymc_rdim.model.structure import GraphSplit, Pieces, splits
from pymc_rdim.model.subjects import GraphSubjects
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array

COSTING_POINTS = 64


def as_posterior(target: Target) -> Posterior:
    """Describe a target."""
    start = target.space.flatten(target.point)
    if not np.isfinite(start).all():
        raise ModelError(
            f"The initial value of {target.space.owners(~np.isfinite(start))} is not finite. "
            "Give it an initval inside its support."
        )
    prior = rough_prior(target, start, prior_draws(target))
    # The cost is known only once some point has reached the likelihood.
    if not np.isfinite(target.log_density(start[None])[0]) and not target.is_opaque:
        target.log_density(prior.sample(np.random.default_rng(0), COSTING_POINTS))
    return Posterior(
        evaluate=Unrounded(target, prior),
        space=target.space,
        rough_prior=prior,
        initial_point=start,
        cost=target.cost,
        call_cost=target.call_cost,
        differentiate=target.value_and_gradient,
        compile_gradient=target.compiled_gradient,
        # An estimate is unbiased only as a whole.
        structure=None if target.noisy else GraphStructure(target),
        runs_user_code=target.is_opaque,
        is_noisy=bool(target.noisy),
    )


class GraphStructure:
    """The ways to take a target apart that its graph shows."""

    def __init__(self, target: Target) -> None:
        self._target, self._pieces = target, Pieces(target)

    @property
    def is_nested(self) -> bool:
        """Whether some vector's prior depends on another variable."""
        return is_hierarchical(self._target.model, self._target.variables)

    @cached_property
    def subjects(self) -> GraphSubjects | None:
        """The calls to the user's code, if they are a population's."""
        target = self._target
        if not target.is_opaque or target.fault or target.others:
            return None
        subjects = GraphSubjects(target, as_posterior)
        return subjects if subjects.is_population else None

    def terms(self, x: Array) -> Array:
        """Return the elementwise terms of the log density, with shape (row, term)."""
        return self._pieces(x)

    @property
    def is_data(self) -> Array:
        """Which of those terms are not a prior's."""
        return self._pieces.is_data

    def splits(self) -> Sequence[GraphSplit]:
        """Return the ways to see the model as φ and a latent θ."""
        return splits(self._target, MOST_HYPERPARAMETERS)

    def split_at(self, hyperparameters: Array) -> GraphSplit:
        """Return the split with φ at these coordinates."""
        return GraphSplit(self._target, hyperparameters)
