"""A target as the fit sees it."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from pytensor.graph.traversal import ancestors

from pymc_rdim.errors import ModelError
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.fit.budgets import Effort
from pymc_rdim.fit.refusals import refuse_noise
from pymc_rdim.model.priors.rough_prior import prior_draws, reference_density
from pymc_rdim.model.structure import GraphSplit, Pieces, splits
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array


def as_problem(
    target: Target,
    hints: Sequence[Array] = (),
    announce: Callable[[str], None] = lambda stage: None,
    effort: Effort | None = None,
) -> Problem:
    """Describe a target to the fit, with the initial point and the hints as starts."""
    start = target.space.flatten(target.point)
    if not np.isfinite(start).all():
        raise ModelError(
            f"The initial value of {target.space.owners(~np.isfinite(start))} is not finite. "
            "Give it an initval inside its support."
        )
    draws = prior_draws(target)
    reference, unbounded = reference_density(target, start, draws)
    # The cost is known only once some point has reached the likelihood.
    if not np.isfinite(target.log_density(start[None])[0]) and not target.is_opaque:
        target.log_density(reference.sample(np.random.default_rng(0), 64))
    starts = np.array([start, *(hint for hint in hints if np.isfinite(hint).all())])
    return Problem(
        evaluate=target.log_density,
        space=target.space,
        reference=reference,
        starts=starts,
        cost=target.cost,
        call_cost=target.call_cost,
        unbounded=unbounded,
        prior_draws=draws,
        partial_hints=tuple(h for h in hints if np.isnan(h).any() and np.isfinite(h).any()),
        is_nested=_is_nested(target),
        value_and_gradient=target.value_and_gradient,
        terms=Pieces(target),
        splits=partial(splits, target, Effort.shared_size),
        split_at=partial(GraphSplit, target),
        runs_user_code=target.is_opaque,
        effort=effort or Effort(),
        announce=announce,
    )


def _is_nested(target: Target) -> bool:
    symbols = {target.symbols[variable] for variable in target.variables}
    for variable, shape in zip(target.variables, target.space.shapes, strict=True):
        term = target.terms.get(target.model.values_to_rvs[variable])
        if shape and term is not None and len(symbols & set(ancestors([term]))) > 1:
            return True
    return False


def check_repeatable(target: Target, problem: Problem, x: Array) -> None:
    """Raise if the user's code gives different answers at the first of these points it allows."""
    if not target.is_opaque:
        return

    def afresh(points: Array) -> Array:
        # A nudge does not change an integer, so recall would hide the noise.
        target.evaluator.forgetful = bool(target.space.is_integer.any())
        try:
            return problem.log_density(points)
        finally:
            target.evaluator.forgetful = False

    for point in x:
        (logp,) = problem.log_density(point[None])
        if np.isfinite(logp):
            return refuse_noise(problem, point, logp, afresh)
