"""The one door to a model, for the chain and for every part of the fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pymc_rdim.budgets import COSTLY_SECONDS, Allowance
from pymc_rdim.exact.target.rough_prior import RoughPrior
from pymc_rdim.exact.target.space import Space
from pymc_rdim.exact.target.structure import Structure
from pymc_rdim.numerics import Array, log_sum_exp

USUAL_CALL_SECONDS = 2e-4  # A batch that costs no more than this is repeated freely.
REPEATS = 4  # Estimates in a mean: enough that luck seldom looks like a tenfold excess.
NUDGE = 4  # Rounding errors by which a point is moved, to have a new estimate of its own.

Differentiate = Callable[[Array], tuple[Array, Array] | None]


@dataclass(frozen=True)
class Posterior:
    """An unnormalised density π on flat vectors.

    Attributes
    ----------
    evaluate : callable
        log π of each row; NaN counts as zero density.
    initial_point : array
        The model's own.
    cost, call_cost : float
        Seconds for a point and for a batch, judged from the graph. They set what is affordable.
    differentiate : callable
        log π and its gradient at each row, or None if there is no gradient. No draw's
        distribution depends on either being right.
    compile_gradient : callable
        A quicker ``differentiate`` for this many rows in all, if they would repay making it.
    structure : Structure, optional
        What the model's graph shows.
    roughness : float
        How far log π may be from a smooth function, beyond rounding.
    section : callable, optional
        If π is an approximate integral: from a point, to the true log density of rows with all
        that was integrated out held at its centre there.
    runs_user_code : bool
        Whether an evaluation is a call that the user pays for, and that may fail far out.
    is_noisy : bool
        Whether ``evaluate`` gives the log of an unbiased estimate, independent between points.
    angle_centre : array, optional
        Once set, π is zero more than half a turn from it.
    """

    evaluate: Callable[[Array], Array]
    space: Space
    rough_prior: RoughPrior
    initial_point: Array
    cost: float
    call_cost: float = 1e-4
    differentiate: Differentiate = lambda x: None
    compile_gradient: Callable[[float], Differentiate | None] = lambda count: None
    structure: Structure | None = None
    roughness: float = 0.0
    section: Callable[[Array], Callable[[Array], Array]] | None = None
    runs_user_code: bool = False
    is_noisy: bool = False
    angle_centre: Array | None = None

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return self.space.size

    @property
    def has_integers(self) -> bool:
        """Whether any coordinate is discrete."""
        return bool(self.space.is_integer.any())

    @property
    def has_gradient(self) -> bool:
        """Whether there is a gradient. Asking builds it."""
        return self.differentiate(np.empty((0, self.size))) is not None

    @property
    def is_smooth(self) -> bool:
        """Whether a trajectory can move every coordinate. Asking may build the gradient."""
        return not self.has_integers and self.has_gradient

    @property
    def is_costly(self) -> bool:
        """Whether evaluations, and not the fit's own arithmetic, take the time."""
        return self.cost > COSTLY_SECONDS

    @property
    def gradient_cost(self) -> float:
        """Seconds for the gradient at a point."""
        return 2 * self.cost

    def affordable(self, seconds: float, least: float, most: float) -> int:
        """Return how many evaluations fit in a time, within limits."""
        return Allowance(seconds, least, most).at(self.cost)

    def affordable_batches(self, least: int, most: int) -> int:
        """Return how many batches in a row are affordable, within limits."""
        if self.is_costly:
            return least
        return Allowance(most * USUAL_CALL_SECONDS, least, most).at(self.call_cost)

    def raw_log_density(self, x: Array) -> Array:
        """Return log π of each row, NaN included."""
        if not self.space.angles or self.angle_centre is None:
            return self.evaluate(x)
        inside = (self.wrapped(x) == x).all(axis=1)
        result = np.full(len(x), -np.inf)
        result[inside] = self.evaluate(x[inside])
        return result

    def log_density(self, x: Array) -> Array:
        """Return log π of each row, with −inf for NaN."""
        return np.fmax(self.raw_log_density(x), -np.inf)

    def value_and_gradient(self, x: Array) -> tuple[Array, Array]:
        """Return log π with −inf for NaN, and the gradient with zero where it is not finite."""
        both = self.differentiate(x)
        assert both is not None
        logp, gradient = both
        if not (is_finite := np.isfinite(gradient)).all():
            gradient = np.where(is_finite, gradient, 0)
        return np.fmax(logp, -np.inf), gradient

    def expecting(self, gradients: float) -> "Posterior":
        """Return π with whichever gradient is quickest for this many."""
        compiled = self.compile_gradient(gradients) if gradients else None
        return self if compiled is None else replace(self, differentiate=compiled)

    def rounding_error(self, x: Array) -> Array:
        """Return the least change in each coordinate that the model would notice, even at zero."""
        return self.space.resolution * (np.abs(x) + self.rough_prior.scale / 100)

    def estimates(self, x: Array, count: int) -> Array:
        """Return new estimates of a noisy log π, of shape (row, count)."""
        nudges = NUDGE * self.rounding_error(x)
        near = x[:, None] + np.arange(1, count + 1)[:, None] * nudges[:, None]
        return self.log_density(near.reshape(-1, self.size)).reshape(len(x), count)

    def steady_log_density(self, x: Array) -> Array:
        """Return log π at points that may have been chosen for the luck of their estimates."""
        if not self.is_noisy:
            return self.log_density(x)
        return log_sum_exp(self.estimates(x, REPEATS), axis=1) - np.log(REPEATS)

    def wrapped(self, x: Array) -> Array:
        """Move angles into the turn on which π is positive."""
        return x if self.angle_centre is None else self.space.wrapped(x, self.angle_centre)

    def centred_on(self, x: Array) -> "Posterior":
        """Return π with the turn of each angle centred on this point, unless it has a centre."""
        if self.angle_centre is not None:
            return self
        return replace(self, angle_centre=self.space.wrapped(x))

    def restricted(self, coordinates: Array, evaluate: Callable[[Array], Array]) -> "Posterior":
        """Return a posterior of some of the variables, with this log density."""
        return Posterior(
            evaluate=evaluate,
            space=self.space.restricted(coordinates),
            rough_prior=self.rough_prior.restricted(coordinates),
            initial_point=self.initial_point[coordinates],
            cost=self.cost,
            call_cost=self.call_cost,
            runs_user_code=self.runs_user_code,
            angle_centre=None if self.angle_centre is None else self.angle_centre[coordinates],
        )

    def holding(self, x: Array, free: Array) -> "Posterior":
        """Return π as a function of the ``free`` coordinates, with the others as they are in x."""

        def whole(rows: Array) -> Array:
            points = np.tile(x, (len(rows), 1))
            points[:, free] = rows
            return points

        def differentiate(rows: Array) -> tuple[Array, Array] | None:
            both = self.differentiate(whole(rows))
            return both and (both[0], both[1][:, free])

        restricted = self.restricted(free, lambda rows: self.evaluate(whole(rows)))
        return replace(restricted, differentiate=differentiate, roughness=self.roughness)
