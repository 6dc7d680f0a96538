"""Where each variable's prior puts its mass, read from the prior's density alone.

Scanning the density works where drawing cannot: for flat priors, and for a ``CustomDist`` that has
only a logp.
"""

from contextlib import suppress

import numpy as np
from pymc.exceptions import TruncationError
from pytensor.graph.basic import Variable

from pymc_rdim.backend.graph import calls_user_code, static_size
from pymc_rdim.exact.target.rough_prior import RoughPrior
from pymc_rdim.model.initial import initial_point_function
from pymc_rdim.model.priors.kinds import (
    counts_with_an_integer,
    is_flat,
    is_handwritten,
    may_be_multimodal,
)
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array

_DISTANCES = 10.0 ** np.arange(-9, 11.1, 0.25)
_OFFSETS = np.r_[-_DISTANCES[::-1], 0.0, _DISTANCES]
ZOOM = 1e16  # The offsets span more than this, so a stretched scan overlaps the last.
MAX_SCANS = 5  # Each moves to a higher peak, or stretches or shrinks the offsets.
MAX_TRANSFORMED_OFFSET = 40  # Beyond this, a transformed value overflows in most models.
MAX_TRANSFORMED_SCALE = 5.0  # Keeps most draws inside that.
DEFAULT_SCALE = 2.0  # For a coordinate whose prior tells nothing.
MAX_BOX = 30  # An integer with fewer values than this is drawn uniformly, whatever its prior.
MIN_PRIOR_DRAWS, PRIOR_DRAWS = 8, 200
DROP = 2.0  # Nats below its peak at which a normal density is two standard deviations out.
SCANNED = 16  # Coordinates of a multivariate prior that are scanned; the rest take their median.
ELEMENTS = 2**20  # Numbers that a scan evaluates at once.


def prior_draws(target: Target) -> Array | None:
    """Draw from the prior if a scan from one point would miss modes, or bounds that move."""
    rvs = [target.model.values_to_rvs[variable] for variable in target.variables]
    if not any(may_be_multimodal(rv) or counts_with_an_integer(target.model, rv) for rv in rvs):
        return None
    count = int(np.clip(ELEMENTS // max(1, target.space.size), MIN_PRIOR_DRAWS, PRIOR_DRAWS))
    drawn = [rv for rv in rvs if not is_flat(rv)]
    # A handwritten prior need not have a way to draw, and a truncated one may give up.
    for chosen in (drawn, [rv for rv in drawn if not is_handwritten(rv)]):
        draw = initial_point_function(target.model, dict.fromkeys(chosen, "prior"))
        target.spend_on_priors(count)
        with suppress(NotImplementedError, TruncationError):
            x = np.full((count, target.space.size), np.nan)
            for seed in range(count):
                with suppress(ValueError):  # A parent's draw may be an invalid parameter.
                    x[seed] = target.space.flatten(draw(seed))
            x = x[np.isfinite(x).all(axis=1)]
            return x if chosen and len(x) else None
    return None


def rough_prior(target: Target, start: Array, draws: Array | None = None) -> RoughPrior:
    """Return a rough stand-in for the prior."""
    space = target.space
    centre, scale = start.copy(), np.full(space.size, DEFAULT_SCALE)
    boxed, unbounded = np.zeros(space.size, bool), np.zeros(space.size, bool)
    for variable, where in zip(target.variables, space.slices, strict=True):
        rv = target.model.values_to_rvs[variable]
        term = target.terms.get(rv)
        if variable.name in space.angles:
            centre[where], scale[where], boxed[where] = 0.0, np.pi, True
        elif is_flat(rv):
            unbounded[where] = True
        else:
            if term is not None and not calls_user_code([term]) and where.stop > where.start:
                profile = _PriorProfile(target, term, start, where)
                centre[where], scale[where], boxed[where] = profile.extent()
            unbounded[where] = is_handwritten(rv) & ~boxed[where]
    if draws is not None and len(draws):
        low, high = np.quantile(draws, [0.02, 0.98], axis=0)
        wider = (high - low > 4 * scale) & ~boxed
        centre, scale = (
            np.where(wider, (low + high) / 2, centre),
            np.where(wider, (high - low) / 3, scale),
        )
        # An integer's bounds were read at the start, and may move with another variable.
        low = np.minimum(centre - scale, draws.min(axis=0) - 0.5)
        high = np.maximum(centre + scale, draws.max(axis=0) + 0.5)
        is_bounded = boxed & space.is_integer
        centre = np.where(is_bounded, (low + high) / 2, centre)
        scale = np.where(is_bounded, (high - low) / 2, scale)
    # A start far from zero tells the scale of a variable whose prior does not.
    scale = np.where(unbounded & ~space.is_transformed, np.maximum(3.0, np.abs(centre) / 3), scale)
    return RoughPrior(centre, scale, boxed, unbounded, draws)


class _PriorProfile:
    """One variable's own prior, along each of its coordinates."""

    def __init__(self, target: Target, term: Variable, start: Array, where: slice) -> None:
        self.target, self.start, self.where = target, start, where
        self.size = where.stop - where.start
        self.elementwise = static_size(term) == self.size
        self.integer = bool(target.space.is_integer[where.start])
        self.transformed = bool(target.space.is_transformed[where.start])
        affordable = int(np.clip(ELEMENTS // (16 * max(1, self.size)), 3, SCANNED))
        self.count = self.size if self.elementwise else min(self.size, affordable)
        self.own = target.space.restricted(np.array([where.start]))
        self.program = target.program([term if self.elementwise else term.sum()])

    def logps(self, values: Array) -> Array:
        """Return the log prior with each coordinate in turn at each row of its values."""
        if not self.elementwise:
            columns = np.arange(values.size) % self.count
            values, shape = values.reshape(-1, 1), values.shape
        result, step = np.empty(values.shape), max(1, ELEMENTS // self.size)
        for rows in (slice(i, i + step) for i in range(0, len(values), step)):
            x = values[rows]
            if not self.elementwise:
                x = np.tile(self.start[self.where], (len(x), 1))
                x[np.arange(len(x)), columns[rows]] = values[rows, 0]
            result[rows] = self._term(x)
        return result if self.elementwise else result.reshape(shape)

    def _term(self, x: Array) -> Array:
        """Evaluate rows of the variable's own coordinates, with the others at the start."""
        space = self.target.space
        own = dict(zip(self.own.names[-1:], self.own.split(x)[-1:], strict=True))
        values = [
            own[name] if name in own else np.broadcast_to(value, (len(x), *value.shape[1:]))
            for name, value in zip(space.names, space.split(self.start[None]), strict=True)
        ]
        # These points are far beyond any that the user had in mind: one that raises has no mass.
        shape = (self.size if self.elementwise else 1,)
        terms = self.target.evaluate(self.program, values, shape, (Exception,))
        return np.where(np.isfinite(terms), terms, -np.inf)

    def _around_peak(self) -> tuple[Array, Array, Array]:
        """Return values on both sides of each coordinate's peak, their logps, and their unit."""
        limit = MAX_TRANSFORMED_OFFSET if self.transformed else np.inf
        offsets = _OFFSETS[np.abs(_OFFSETS) < limit]
        offsets = np.unique(np.rint(offsets)) if self.integer else offsets
        peak, unit = self.start[self.where][: self.count], np.ones(self.count)
        for _ in range(MAX_SCANS):
            values = peak + unit * offsets[:, None]
            logps = self.logps(values)
            middle = logps[len(offsets) // 2]
            higher = logps.max(axis=0) > middle + 0.5
            inside = logps >= logps.max(axis=0) - DROP
            # A prior may be wider than the longest offset, or narrower than the shortest.
            is_wider, is_narrower = inside[0] | inside[-1], inside.sum(axis=0) == 1
            can_zoom = np.isfinite(middle) & ~higher & (not (self.transformed or self.integer))
            zooms = can_zoom & (is_wider != is_narrower)
            if not higher.any() and not zooms.any():
                break
            unit *= np.where(zooms, np.where(is_wider, ZOOM, 1 / ZOOM), 1.0)
            peak = np.where(higher, values[logps.argmax(axis=0), np.arange(self.count)], peak)
        return values, logps, unit

    def extent(self) -> tuple[Array, Array, Array]:
        """Return each coordinate's centre and scale, and whether they are those of a box."""
        start, columns = self.start[self.where][: self.count], np.arange(self.count)
        values, logps, unit = self._around_peak()
        middle, inside = logps[len(logps) // 2], logps >= logps.max(axis=0) - DROP
        first, last = inside.argmax(axis=0), len(logps) - 1 - inside[::-1].argmax(axis=0)
        endless = ((first == 0) | (last == len(logps) - 1)) & ~np.isinf(middle)
        low, high = values[first, columns], values[last, columns]
        centre, scale = (low + high) / 2, np.maximum((high - low) / 3, 1e-9 * np.minimum(unit, 1))
        boxed = np.zeros(self.count, bool)
        if self.integer:
            low, high = (self._edge(values, logps, side) for side in (1, -1))
            boxed = high - low < np.maximum(MAX_BOX, 8 * scale)
            centre = np.where(boxed, (low + high) / 2, centre)
            scale = np.where(boxed, (high - low + 1) / 2, np.maximum(scale, 1.0))
        blind = endless | np.isinf(logps).all(axis=0)
        centre, scale = np.where(blind, start, centre), np.where(blind, DEFAULT_SCALE, scale)
        if self.transformed:
            scale = np.minimum(scale, MAX_TRANSFORMED_SCALE)
        boxed &= ~blind
        # Coordinates that were not scanned share a box that all the others have.
        is_shared = boxed.all() and not (np.ptp(centre) or np.ptp(scale))
        rest = self.start[self.where][self.count :]
        return (
            np.r_[centre, np.full(len(rest), centre[0]) if is_shared else rest],
            np.r_[scale, np.full(len(rest), np.median(scale))],
            np.r_[boxed, np.full(len(rest), is_shared)],
        )

    def _edge(self, values: Array, logps: Array, side: int) -> Array:
        """Bisect for an integer's lowest (side 1) or highest (side −1) possible value."""
        values, possible = values[::side], np.isfinite(logps[::side])
        index, columns = possible.argmax(axis=0), np.arange(self.count)
        good, bad = values[index, columns], values[np.maximum(index - 1, 0), columns]
        while (np.abs(good - bad) > 1).any():
            middle = np.where(np.abs(good - bad) > 1, np.rint((good + bad) / 2), good)
            allowed = np.isfinite(self.logps(middle[None])[0])
            good, bad = np.where(allowed, middle, good), np.where(allowed, bad, middle)
        return good
