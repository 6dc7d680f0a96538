"""Where each variable's prior puts its mass, read from the prior's density alone.

Scanning the density works where drawing cannot: for flat priors, and for a ``CustomDist`` that has
only a logp.
"""

from contextlib import suppress

import numpy as np
from pymc.distributions.custom import CustomDistRV
from pytensor.graph.basic import Variable

from pymc_rdim.backend.graph import calls_user_code, lower_dims, static_size
from pymc_rdim.densities.student.density import Independent
from pymc_rdim.model.initial import initial_point_function
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array

_DISTANCES = 10.0 ** np.arange(-9, 11.1, 0.25)
_OFFSETS = np.r_[-_DISTANCES[::-1], 0.0, _DISTANCES]
ZOOM = 1e16
PRIOR_DRAWS = 200
DROP = 2.0  # Nats below its peak at which a normal density is two standard deviations out.
SCANNED = 16  # Coordinates of a multivariate prior that are scanned; the rest take their median.
ELEMENTS = 2**20  # Numbers that a scan evaluates at once.


def distribution_of(rv: Variable) -> Variable:
    """Return the draw behind a model variable, looking through ``pymc.dims``."""
    if not hasattr(rv.type, "dims"):
        return rv
    (lowered,) = lower_dims([rv])
    while not hasattr(lowered.owner.op, "ndim_supp"):
        lowered = lowered.owner.inputs[0]
    return lowered


def family(target: Target, variable: Variable) -> str:
    """Return the class name of the Op that draws a value variable's prior."""
    return type(distribution_of(target.model.values_to_rvs[variable]).owner.op).__name__


def is_flat(target: Target, variable: Variable) -> bool:
    """Say whether a value variable's prior is one of PyMC's improper ones."""
    return family(target, variable) in ("FlatRV", "HalfFlatRV")


def is_handwritten(target: Target, variable: Variable) -> bool:
    """Say whether a prior is a logp of the user's, which may have any shape and any integral."""
    rv = distribution_of(target.model.values_to_rvs[variable])
    return isinstance(rv.owner.op, CustomDistRV)


def prior_draws(target: Target) -> Array | None:
    """Draw from the prior if it may have several modes, which a scan from one point would miss."""
    model = target.model
    kinds = ("Mixture", "Custom", "Interpolated", "Hurdle")
    if not any(kind in family(target, v) for v in target.variables for kind in kinds):
        return None
    count = int(np.clip(ELEMENTS // max(1, target.space.size), 8, PRIOR_DRAWS))
    drawn = [v for v in target.variables if not is_flat(target, v)]
    # A handwritten prior need not have a way to draw.
    for chosen in (drawn, [v for v in drawn if not is_handwritten(target, v)]):
        draw = initial_point_function(model, {model.values_to_rvs[v]: "prior" for v in chosen})
        target.spend_on_priors(count)
        with suppress(NotImplementedError):
            x = np.array([target.space.flatten(draw(seed)) for seed in range(count)])
            return x[np.isfinite(x).all(axis=1)] if chosen else None
    return None


def reference_density(
    target: Target, start: Array, draws: Array | None = None
) -> tuple[Independent, Array]:
    """Return a rough stand-in for the prior, and which coordinates' priors give no scale."""
    space = target.space
    centre, scale = start.copy(), np.full(space.size, 2.0)
    boxed, unbounded = np.zeros(space.size, bool), np.zeros(space.size, bool)
    for variable, where in zip(target.variables, space.slices, strict=True):
        term = target.terms.get(target.model.values_to_rvs[variable])
        if variable.name in space.angles:
            centre[where], scale[where], boxed[where] = 0.0, np.pi, True
        elif is_flat(target, variable):
            unbounded[where] = True
        else:
            if term is not None and not calls_user_code([term]) and where.stop > where.start:
                centre[where], scale[where], boxed[where] = _Scan(
                    target, term, start, where
                ).extent()
            unbounded[where] = is_handwritten(target, variable) & ~boxed[where]
    if draws is not None and len(draws):
        low, high = np.quantile(draws, [0.02, 0.98], axis=0)
        wider = (high - low > 4 * scale) & ~boxed
        centre, scale = (
            np.where(wider, (low + high) / 2, centre),
            np.where(wider, (high - low) / 3, scale),
        )
    # A start far from zero tells the scale of a variable whose prior does not.
    scale = np.where(unbounded & ~space.is_transformed, np.maximum(3.0, np.abs(centre) / 3), scale)
    return Independent(centre, scale, boxed), unbounded


class _Scan:
    """One variable's own prior, along each of its coordinates."""

    def __init__(self, target: Target, term: Variable, start: Array, where: slice) -> None:
        self.target, self.start, self.where = target, start, where
        self.size = where.stop - where.start
        self.elementwise = static_size(term) == self.size
        self.integer = bool(target.space.is_integer[where.start])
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

    def extent(self) -> tuple[Array, Array, Array]:
        start = self.start[self.where][: self.count]
        # Beyond this, a transformed value overflows in most models.
        transformed = self.target.space.is_transformed[self.where.start]
        offsets = _OFFSETS[np.abs(_OFFSETS) < (40 if transformed else np.inf)]
        offsets = np.unique(np.rint(offsets)) if self.integer else offsets
        peak, columns, unit = start, np.arange(self.count), np.ones(self.count)
        for _ in range(5):
            values = peak + unit * offsets[:, None]
            logps = self.logps(values)
            middle = logps[len(offsets) // 2]
            higher = logps.max(axis=0) > middle + 0.5
            inside = logps >= logps.max(axis=0) - DROP
            # A prior may be wider than the longest offset, or narrower than the shortest.
            is_wider, is_narrower = inside[0] | inside[-1], inside.sum(axis=0) == 1
            zoom = (1 * is_wider - is_narrower) * (np.isfinite(middle) & ~higher)
            zoom *= not (transformed or self.integer)
            if not higher.any() and not zoom.any():
                break
            unit *= ZOOM**zoom
            peak = np.where(higher, values[logps.argmax(axis=0), columns], peak)
        first, last = inside.argmax(axis=0), len(offsets) - 1 - inside[::-1].argmax(axis=0)
        endless = ((first == 0) | (last == len(offsets) - 1)) & ~np.isinf(middle)
        low, high = values[first, columns], values[last, columns]
        centre, scale = (low + high) / 2, np.maximum((high - low) / 3, 1e-9 * np.minimum(unit, 1))
        boxed = np.zeros(self.count, bool)
        if self.integer:
            low, high = (self._edge(values, logps, side) for side in (1, -1))
            boxed = high - low < np.maximum(30, 8 * scale)
            centre = np.where(boxed, (low + high) / 2, centre)
            scale = np.where(boxed, (high - low + 1) / 2, np.maximum(scale, 1.0))
        blind = endless | np.isinf(logps).all(axis=0)
        centre, scale = np.where(blind, start, centre), np.where(blind, 2.0, scale)
        if transformed:
            scale = np.minimum(scale, 5.0)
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
