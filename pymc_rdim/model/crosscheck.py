"""The run-time check of the batched log density against PyMC's own.

The graph as written is asked first, as it needs no compiling. PyMC's compiled function is asked
only where that disagrees, or may itself have overflowed.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from pytensor.graph.basic import Variable

from pymc_rdim.backend.literal import Literal
from pymc_rdim.errors import LikelihoodError, ModelError
from pymc_rdim.numerics import Array

if TYPE_CHECKING:
    from pymc_rdim.model.target import Target

T = TypeVar("T")

TOLERANCE = 0.01  # Nats. Ill-conditioned factorisations differ by less, and no posterior shows it.
NEAR = 8.0  # Standard deviations from the mass within which a zero density is checked.
NEGLIGIBLE = 25.0  # Nats below the mass at which a density may as well be zero.
WORK = 5e6  # Past this much `Literal.work`, no more points are checked than must be.
MOST_WORK = 4 * WORK  # Past this, the lowest of the points beside the mass is skipped too.
RELATIVE, ROUNDINGS = 1e-9, 30  # A large log density may also differ by the larger of these shares.
FIRST_CHECK, GROWTH = 100.0, 10  # A running chain is checked at update 100, 1,000, and so on.
# Rows that one check takes: typical ones, and zeros near them. Fewer with the user's code.
TYPICAL, ZEROS, SPARING = 4, 6, 2
NOTED, REMEMBERED = 4, 64  # Rows of zero density that are kept: of one batch, and in all.
BESIDE_START, JITTER = 3, 0.1  # Rows near the initial point, and their standard deviation.
STRETCHED, STRETCHES = 8, (-2, 2, -3, 3)  # Rows whose offsets from the centre are so multiplied.
ONE_SIGMA = 0.7  # The share of a normal within about one standard deviation.
NUDGE = 100  # Rounding errors by which a point is moved, to be new to the user's code.


class Crosscheck:
    """Compares a target with PyMC, and makes it fall back to PyMC's function if they differ.

    Attributes
    ----------
    has_failed : bool
        Whether they did differ, so that whatever came before was made under a wrong density.
    """

    def __init__(self, target: "Target") -> None:
        self._target, self._work = target, 0
        self.has_failed = False
        self._zeros: deque[Array] = deque(maxlen=REMEMBERED)
        self._scans: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Crosscheck, (None,), {"_target": self._target, "has_failed": self.has_failed}

    def next_after(self, update: float) -> float:
        """Return the update at which a chain is checked next: never, if that takes calls."""
        return np.inf if self._target.is_opaque else GROWTH * update

    def note(self, zeros: Array) -> None:
        """Remember a few rows at which the density was NaN or −inf, in case they lie near mass."""
        self._zeros.extend(np.array(zeros[:NOTED]))

    def around(self, fit: Callable[[], T], mass: Callable[[T], Array]) -> T:
        """Run a fit and check the rows that it found typical; run it again after a difference."""
        target, before = self._target, self._target.fault
        try:
            result = fit()
        except ModelError:
            # The model is blamed only if PyMC sees the same model.
            with suppress(LikelihoodError, ModelError):
                self.check(self.near_start())
            if target.fault == before:
                raise
        else:
            self.check(mass(result))
            if target.fault == before:
                return result
        return fit()

    def near_start(self) -> Array:
        """Return the initial point, and rows beside it, as symmetry hides much there."""
        target = self._target
        start = target.space.flatten(target.point)
        count = 0 if target.is_opaque else BESIDE_START
        noise = np.random.default_rng(0).standard_normal((count, len(start)))
        return np.vstack([start, start + JITTER * noise])

    def check(self, mass: Array, claimed: float | None = None) -> None:
        """Check some of these typical rows, and rows near them where the density is zero.

        If the model calls the user's code, only the first row and the last are evaluated.
        ``claimed`` is a log density for the last row that came from elsewhere than the target.
        """
        target = self._target
        if target.fault or not len(mass):
            return
        with np.errstate(all="ignore"):
            self._work = 0
            wanted = SPARING if target.is_opaque else TYPICAL
            rows = np.unique(np.linspace(0, len(mass) - 1, wanted).astype(int))
            if claimed is not None and target.is_opaque:
                rows, logps = rows[-1:], np.array([claimed])
            else:
                logps = target.log_density(mass[rows])
                logps[-1] = logps[-1] if claimed is None else claimed
            floor = np.fmax(logps, -np.inf).min() - NEGLIGIBLE
            for count, i in enumerate(np.roll(np.arange(len(rows)), 1)):
                if count < SPARING or self._work < WORK:
                    self._compare(mass[rows[i]], logps[i], floor)
            for x in self._beside(mass):
                self._compare(x, target.log_density(x[None])[0], floor)

    def _beside(self, mass: Array) -> Array:
        """Return rows near the mass where the density is zero or lowest: it may be wrongly so."""
        target, centre = self._target, np.median(mass, axis=0)
        spread = np.quantile(np.abs(mass - centre), ONE_SIGMA, axis=0)
        scale = np.maximum(spread, np.where(target.space.is_integer, 0.5, np.finfo(float).tiny))
        zeros = np.reshape(self._zeros, (-1, len(centre)))
        self._zeros.clear()
        lowest = zeros[:0]
        if not target.is_opaque:
            offsets = mass[:: -(-len(mass) // STRETCHED)] - centre
            probes = np.concatenate([centre + stretch * offsets for stretch in STRETCHES])
            logp = np.fmax(target.log_density(probes), -np.inf)
            zeros = np.concatenate([zeros, probes[np.isinf(logp)]])
            if self._work < MOST_WORK:
                lowest = probes[[np.where(np.isinf(logp), np.inf, logp)[: len(logp) // 2].argmin()]]
        distance = (np.abs(zeros - centre) / scale).max(axis=1, initial=0)
        nearest = np.argsort(distance)[: SPARING if target.is_opaque else ZEROS]
        return np.concatenate([lowest, zeros[nearest[distance[nearest] < NEAR]]])

    def _compare(self, x: Array, ours: float, floor: float) -> None:
        target = self._target
        if target.fault:
            return
        target.spend(1)
        with suppress(Exception):  # Whatever cannot run as written is left to PyMC.
            # Nudged, so that the user's code is called at no point twice; noise would show it.
            is_nudged = target.is_opaque and not target.noisy
            nudged = x * (1 + NUDGE * target.space.resolution) if is_nudged else x
            values = target.split(nudged[None])
            written, is_doubtful = self.as_written(values)
            if self._agree(ours, written) and (np.isfinite(ours) or not is_doubtful):
                return
        try:
            # Twice, because code of the user's that disagrees with itself shows nothing.
            theirs, again = target.in_pymc.log_density(np.array([x, x]))
        except LikelihoodError:
            return
        matters = np.fmax(ours, theirs) > floor
        if matters and self._agree(theirs, again) and not self._agree(ours, theirs):
            self.has_failed = True
            target.fall_back(
                f"The batched log density is {ours:.6g} where PyMC's is {theirs:.6g}, at "
                f"{target.space.describe(x)}."
            )

    def _agree(self, a: float, b: float) -> bool:
        if not (np.isfinite(a) and np.isfinite(b)):
            return not (np.isfinite(a) or np.isfinite(b))
        share = max(RELATIVE, ROUNDINGS * self._target.space.resolution)
        return abs(a - b) <= TOLERANCE + share * abs(a)

    def literal(self, values: list[Array], extra: Sequence[Variable]) -> Literal:
        """Return an evaluator of the model's own graphs at the first row of values."""
        target = self._target
        inputs = zip([*target.variables, *extra], values, strict=False)
        point = {v: value[0, ...] for v, value in inputs}
        point |= dict(zip(target.others, target.context, strict=True))
        return Literal(point, target.model.check_bounds, self._scans)

    def as_written(self, values: list[Array]) -> tuple[float, bool]:
        """Return the log density at one row, and whether rounding may be why it is not finite."""
        target = self._target
        literal, logp = self.literal(values, target.extra), 0.0
        for factor in chain.from_iterable(target.staged_factors()):
            logp += np.sum(literal(target.written[factor]), dtype=float)
            if not np.isfinite(logp):
                return logp, target.written[factor] in literal.doubtful
        self._work += literal.work
        return logp, False
