"""What the fit knows of a posterior."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from pymc_rdim.densities.mixture import Density
from pymc_rdim.densities.student.density import Independent
from pymc_rdim.exact.space import Space
from pymc_rdim.fit.budgets import Budget, Effort
from pymc_rdim.numerics import Array
from pymc_rdim.reductions.emulator.density import Emulator
from pymc_rdim.reductions.latent.density import Split

COSTLY_SECONDS = 1e-4


def _unavailable(*args: Array) -> Any:
    raise NotImplementedError("this problem is only a log density")


class Subjects(Protocol):
    """A model's calls to the user's code, each of which is taken to be one subject's."""

    @property
    def is_population(self) -> bool:
        """Whether there are several, with so few arguments that they can be emulated."""

    @property
    def is_added(self) -> bool:
        """Whether the results are log likelihoods."""

    def calls(self, x: Array) -> tuple[Array, Array]:
        """Return arguments and results, of shape (subject, entry, row), at rows just evaluated."""

    def emulated(self, emulator: Emulator) -> "Problem":
        """Return the problem with the emulator's results in place of the calls'."""


@dataclass(frozen=True)
class Problem:
    """A log density with what is known of it beforehand.

    Attributes
    ----------
    evaluate : callable
        The unnormalised log density of each row; NaN counts as zero density.
    reference : Independent
        Roughly the prior: where to look for mass.
    starts : array
        The initial point, then any hints.
    cost, call_cost : float
        Seconds for a point and for a batch, judged from the graph. They set what is affordable.
    unbounded : array of bool
        Coordinates whose prior may be improper, and gives no scale.
    is_nested : bool
        Whether some vector's prior depends on another variable.
    roughness : float
        How far the log density may be from a smooth function, beyond rounding.
    prior_draws : array, optional
        Draws from a prior that ``reference`` cannot stand for, such as a mixture.
    partial_hints : tuple of array
        Hints with NaN at the coordinates that are left to the search.
    value_and_gradient : callable
        The log density and its gradient at each row, or None if there is no gradient.
    terms : callable
        The elementwise terms of the log density, with shape (row, term).
    splits, split_at : callable
        The ways to see the model as φ and a latent θ, and the one with φ at given coordinates.
    runs_user_code : bool
        Whether an evaluation is a call that the user pays for, and that may fail far out.
    subjects : Subjects, optional
        Those calls, one by one.
    is_noisy : bool
        Whether ``evaluate`` gives the log of an unbiased estimate, independent between points.
    head_start : Density, optional
        An envelope for a posterior that may be like this one.
    angle_centre : array, optional
        Once set, the density is zero more than half a turn from it.
    announce : callable
        Hears which stage the fit is in.
    """

    evaluate: Callable[[Array], Array]
    space: Space
    reference: Independent
    starts: Array
    cost: float
    unbounded: Array
    call_cost: float = 1e-4
    roughness: float = 0.0
    is_nested: bool = False
    prior_draws: Array | None = None
    partial_hints: tuple[Array, ...] = ()
    value_and_gradient: Callable[[Array], tuple[Array, Array] | None] = lambda x: None
    terms: Callable[[Array], Array] = _unavailable
    splits: Callable[[], Iterable[Split]] = tuple
    split_at: Callable[[Array], Split] = _unavailable
    runs_user_code: bool = False
    subjects: Subjects | None = None
    is_noisy: bool = False
    head_start: Density | None = None
    effort: Effort = field(default_factory=Effort)
    angle_centre: Array | None = None
    announce: Callable[[str], None] = field(default=lambda stage: None)

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return self.space.size

    @property
    def is_costly(self) -> bool:
        """Whether evaluations, and not the fit's own arithmetic, take the time."""
        return self.cost > COSTLY_SECONDS

    @property
    def can_be_charted(self) -> bool:
        """Whether a point survives a change of coordinates, with no wrapping or rounding."""
        return not self.space.angles and set(self.space.dtypes) == {"float64"}

    @property
    def gradient_cost(self) -> float:
        """Seconds for the gradient at a point."""
        return 2 * self.cost

    @property
    def has_gradient(self) -> bool:
        """Whether there is a gradient. Asking builds it."""
        return self.value_and_gradient(self.starts[:0]) is not None

    def differentiated(self, x: Array) -> tuple[Array, Array]:
        """Return the log density with −inf for NaN, and the gradient with zero for that or ±inf."""
        both = self.value_and_gradient(x)
        assert both is not None
        logp, gradient = both
        is_finite = np.isfinite(gradient)
        return np.fmax(logp, -np.inf), gradient if is_finite.all() else np.where(
            is_finite, gradient, 0
        )

    def restricted(self, coordinates: Array, evaluate: Callable[[Array], Array]) -> "Problem":
        """Return a problem on some of the variables, with this log density."""
        parts = self.reference.centre, self.reference.scale, self.reference.boxed
        is_alike = np.array_equal(getattr(self.head_start, "shared", ()), coordinates)
        return Problem(
            evaluate=evaluate,
            space=self.space.restricted(coordinates),
            reference=Independent(*(part[coordinates] for part in parts)),
            starts=self.starts[:, coordinates],
            cost=self.cost,
            call_cost=self.call_cost,
            unbounded=self.unbounded[coordinates],
            runs_user_code=self.runs_user_code,
            head_start=getattr(self.head_start, "marginal", None) if is_alike else None,
            effort=self.effort,
            announce=self.announce,
        )

    def sweeps(self, least: int, most: int) -> int:
        """Return how many batches in a row are affordable, within limits."""
        return least if self.is_costly else int(np.clip(most * 2e-4 / self.call_cost, least, most))

    def affordable(self, seconds: float, least: float, most: float) -> int:
        """Return how many evaluations fit in a time, within limits."""
        return Budget(seconds, least, most).at(self.cost)

    def raw_log_density(self, x: Array) -> Array:
        """Return the log density of each row, NaN included."""
        if not self.space.angles or self.angle_centre is None:
            return self.evaluate(x)
        inside = (self.space.wrapped(x, self.angle_centre) == x).all(axis=1)
        result = np.full(len(x), -np.inf)
        result[inside] = self.evaluate(x[inside])
        return result

    def log_density(self, x: Array) -> Array:
        """Return the log density of each row, with −inf for NaN."""
        return np.fmax(self.raw_log_density(x), -np.inf)
