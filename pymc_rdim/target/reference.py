"""Where each variable's prior puts its mass, read from the prior's density alone.

Scanning the density works where drawing cannot: for flat priors, and for a ``CustomDist`` that has
only a logp.
"""

import numpy as np
from pytensor.graph.basic import Variable

from pymc_rdim.envelopes.student import Independent
from pymc_rdim.numerics import Array
from pymc_rdim.target.graph import calls_user_code, lower_dims, static_size
from pymc_rdim.target.target import Target

_DISTANCES = 10.0 ** np.arange(-9, 11.1, 0.25)
_OFFSETS = np.r_[-_DISTANCES[::-1], 0.0, _DISTANCES]
DROP = 2.0  # Nats below its peak at which a normal density is two standard deviations out.
SCANNED = 16  # Coordinates of a multivariate prior that are scanned; the rest take their median.


def distribution_of(rv: Variable) -> Variable:
    """Return the draw behind a model variable, looking through ``pymc.dims``."""
    if not hasattr(rv.type, "dims"):
        return rv
    (lowered,) = lower_dims([rv])
    while not hasattr(lowered.owner.op, "ndim_supp"):
        lowered = lowered.owner.inputs[0]
    return lowered


def _family(target: Target, variable: Variable) -> str:
    return type(distribution_of(target.model.values_to_rvs[variable]).owner.op).__name__


def is_flat(target: Target, variable: Variable) -> bool:
    """Say whether a value variable's prior is one of PyMC's improper ones."""
    return _family(target, variable) in ("FlatRV", "HalfFlatRV")


def reference_density(target: Target, start: Array) -> tuple[Independent, Array]:
    """Return a rough stand-in for the prior, and which coordinates have an improper one."""
    space = target.space
    centre, scale = start.copy(), np.full(space.size, 2.0)
    boxed, unbounded = np.zeros(space.size, bool), np.zeros(space.size, bool)
    for variable, where in zip(target.variables, space.slices, strict=True):
        term = target.terms.get(target.model.values_to_rvs[variable])
        if variable.name in space.angles:
            centre[where], scale[where], boxed[where] = 0.0, np.pi, True
        elif is_flat(target, variable):
            unbounded[where] = True
        elif term is not None and not calls_user_code([term]) and where.stop > where.start:
            found = _Scan(target, term, start, where).extent()
            centre[where], scale[where], boxed[where], unbounded[where] = found
    # A start far from zero tells the scale of a variable whose prior does not.
    logged = space.spread([name.endswith("__") for name in space.names])
    scale = np.where(unbounded & ~logged, np.maximum(3.0, np.abs(start) / 3), scale)
    return Independent(centre, scale, boxed), unbounded


class _Scan:
    """One variable's own prior, along each of its coordinates."""

    def __init__(self, target: Target, term: Variable, start: Array, where: slice) -> None:
        self.target, self.start, self.where = target, start, where
        self.size = where.stop - where.start
        self.elementwise = static_size(term) == self.size
        self.integer = bool(target.space.is_integer[where.start])
        self.count = self.size if self.elementwise else min(self.size, SCANNED)
        self.program = target.program([term if self.elementwise else term.sum()])

    def heights(self, values: Array) -> Array:
        """Return the log prior with each coordinate in turn at values of shape (try, coordinate)."""
        first = self.where.start
        if self.elementwise:
            x = np.tile(self.start, (len(values), 1))
            x[:, self.where] = values
        else:
            x = np.tile(self.start, (values.size, 1))
            x[np.arange(values.size), first + np.arange(values.size) % self.count] = values.ravel()
        shape = (self.size,) if self.elementwise else ()
        terms = self.target.evaluate(self.program, self.target.space.split(x), shape)
        return np.nan_to_num(
            terms.reshape(values.shape), nan=-np.inf, posinf=-np.inf, neginf=-np.inf
        )

    def extent(self) -> tuple[Array, Array, Array, Array]:
        start = self.start[self.where][: self.count]
        # Beyond this, a transformed value overflows in most models.
        transformed = self.target.space.names[self.target.space.slices.index(self.where)].endswith(
            "__"
        )
        offsets = _OFFSETS[np.abs(_OFFSETS) < (40 if transformed else np.inf)]
        offsets = np.unique(np.rint(offsets)) if self.integer else offsets
        peak, columns = start, np.arange(self.count)
        for _ in range(3):
            values = peak + offsets[:, None]
            heights = self.heights(values)
            middle = heights[len(offsets) // 2]
            higher = heights.max(axis=0) > middle + 0.5
            if not higher.any():
                break
            peak = np.where(higher, values[heights.argmax(axis=0), columns], peak)
        inside = heights >= heights.max(axis=0) - DROP
        first, last = inside.argmax(axis=0), len(offsets) - 1 - inside[::-1].argmax(axis=0)
        endless = ((first == 0) | (last == len(offsets) - 1)) & ~np.isinf(middle)
        low, high = values[first, columns], values[last, columns]
        centre, scale = (low + high) / 2, np.maximum((high - low) / 3, 1e-9)
        boxed = np.zeros(self.count, bool)
        if self.integer:
            low, high = (self._edge(values, heights, side) for side in (1, -1))
            boxed = high - low < np.maximum(30, 8 * scale)
            centre = np.where(boxed, (low + high) / 2, centre)
            scale = np.where(boxed, (high - low + 1) / 2, np.maximum(scale, 1.0))
        blind = endless | np.isinf(heights).all(axis=0)
        centre, scale = np.where(blind, start, centre), np.where(blind, 2.0, scale)
        if transformed:
            scale = np.minimum(scale, 5.0)
        missing = self.size - self.count
        return (
            np.r_[centre, self.start[self.where][self.count :]],
            np.r_[scale, [np.median(scale)] * missing],
            np.r_[boxed & ~blind, np.zeros(missing, bool)],
            np.r_[endless, np.zeros(missing, bool)] & self._may_be_improper(),
        )

    def _may_be_improper(self) -> bool:
        """Say whether the user wrote the prior; PyMC's own are proper, however vague."""
        variable = self.target.variables[self.target.space.slices.index(self.where)]
        return _family(self.target, variable).startswith("Custom")

    def _edge(self, values: Array, heights: Array, side: int) -> Array:
        """Bisect for an integer's lowest (side 1) or highest (side −1) possible value."""
        values, possible = values[::side], np.isfinite(heights[::side])
        index, columns = possible.argmax(axis=0), np.arange(self.count)
        good, bad = values[index, columns], values[np.maximum(index - 1, 0), columns]
        while (np.abs(good - bad) > 1).any():
            middle = np.where(np.abs(good - bad) > 1, np.rint((good + bad) / 2), good)
            allowed = np.isfinite(self.heights(middle[None])[0])
            good, bad = np.where(allowed, middle, good), np.where(allowed, bad, middle)
        return good
