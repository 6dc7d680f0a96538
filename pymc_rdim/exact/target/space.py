"""The flat vector that holds a model's variables."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from pymc_rdim.numerics import Array, Rng
from pymc_rdim.storage import stored


@stored("Space")
@dataclass(frozen=True)
class Space:
    """Names, shapes and kinds of the variables in a flat vector.

    An integer k is held as any real in [k − ½, k + ½), which makes its mass function a density.
    An angle is held as any real, and wrapped when it is handed back.
    """

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]
    angles: tuple[str, ...] = ()

    @cached_property
    def slices(self) -> tuple[slice, ...]:
        """Where each variable lies."""
        ends = list(accumulate(map(prod, self.shapes)))
        return tuple(map(slice, [0, *ends], ends))

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return self.slices[-1].stop

    @cached_property
    def coordinates(self) -> list[Array]:
        """Each variable's coordinates, in its own shape."""
        pairs = zip(self.slices, self.shapes, strict=True)
        return [np.arange(where.start, where.stop).reshape(shape) for where, shape in pairs]

    def spread(self, values: Any) -> Array:
        """Repeat one value for each variable over its coordinates."""
        return np.repeat(values, list(map(prod, self.shapes)))

    @cached_property
    def is_integer(self) -> Array:
        """Which coordinates are discrete."""
        return self.spread([np.dtype(dtype).kind != "f" for dtype in self.dtypes])

    @cached_property
    def is_angle(self) -> Array:
        """Which coordinates are periodic."""
        return self.spread([name in self.angles for name in self.names])

    @cached_property
    def is_transformed(self) -> Array:
        """Which coordinates are on a log or other transformed scale, by PyMC's naming."""
        return self.spread([name.endswith("__") for name in self.names])

    def vectors(self, shortest: int) -> Iterator[Array]:
        """Yield the coordinates of the real variables with one length, in shape (effect, entry)."""
        reals = [v for v in self.coordinates if not (self.is_integer | self.is_angle)[v].any()]
        for length in sorted({n for v in reals for n in v.shape if n >= shortest}, reverse=True):
            blocks = [np.moveaxis(v, v.shape.index(length), -1) for v in reals if length in v.shape]
            yield np.concatenate([block.reshape(-1, length) for block in blocks])

    def restricted(self, coordinates: Array) -> "Space":
        """Return the space of the variables that start at these coordinates."""
        kept = [i for i, where in enumerate(self.slices) if where.start in coordinates]
        names, shapes, dtypes = zip(
            *((self.names[i], self.shapes[i], self.dtypes[i]) for i in kept), strict=True
        )
        return Space(names, shapes, dtypes, tuple(name for name in self.angles if name in names))

    @cached_property
    def resolution(self) -> float:
        """The relative precision of the coarsest floating-point variable."""
        return float(np.finfo("float32" if "float32" in self.dtypes else "float64").eps)

    def holds(self, x: Array) -> Array:
        """Say which rows are finite, and within each integer dtype's range.

        Any other row must have zero density, as `split` would give it the value at the range's end.
        """
        inside = np.isfinite(x).all(axis=1)
        for where, dtype in zip(self.slices, self.dtypes, strict=True):
            if dtype[0] != "f":
                (low, high), value = integer_range(dtype), np.rint(x[:, where])
                inside &= ((low <= value) & (value <= high)).all(axis=1)
        return inside

    def rounded(self, x: Array) -> Array:
        """Round to what single-precision variables can hold, so h and π see the same point."""
        if "float32" not in self.dtypes:
            return x
        with np.errstate(over="ignore"):
            return np.where(self.spread(np.array(self.dtypes) == "float32"), x.astype("f4"), x)

    def wrapped(self, x: Array, centre: Any = 0.0) -> Array:
        """Move angles to within half a turn of the centre."""
        if not self.angles:
            return x
        return np.where(self.is_angle, x - 2 * np.pi * np.rint((x - centre) / (2 * np.pi)), x)

    def dequantised(self, x: Array, rng: Rng) -> Array:
        """Return a point as a state. Given an integer, its place within its cell is uniform."""
        if not self.is_integer.any():
            return x
        return np.where(self.is_integer, np.rint(x) + rng.uniform(-0.5, 0.5, x.shape), x)

    def split(self, x: Array) -> list[Array]:
        """Return each variable's values for rows of flat vectors."""
        x, values = self.wrapped(x), []
        with np.errstate(all="ignore"):
            for where, shape, dtype in zip(self.slices, self.shapes, self.dtypes, strict=True):
                value = x[:, where]
                if dtype[0] != "f":
                    value = np.rint(value).clip(*integer_range(dtype))
                values.append(value.astype(dtype).reshape(len(x), *shape))
        return values

    def flatten(self, point: Mapping[str, Any]) -> Array:
        """Return the flat vector of a point."""
        return np.concatenate([np.ravel(point[name]) for name in self.names], dtype=float)

    def labels(self) -> list[str]:
        """Return a name such as ``beta[0]`` for each coordinate."""
        return [
            name + (str(list(index)) if shape else "")
            for name, shape in zip(self.names, self.shapes, strict=True)
            for index in np.ndindex(shape)
        ]

    def names_at(self, coordinates: Array) -> tuple[str, ...]:
        """Return the variables that hold the marked coordinates."""
        pairs = zip(self.names, self.slices, strict=True)
        return tuple(name for name, where in pairs if coordinates[where].any())

    def owners(self, coordinates: Array) -> str:
        """Name those variables, for a message."""
        return ", ".join(map(repr, self.names_at(coordinates)))

    def describe(self, x: Array) -> str:
        """Write one flat vector out for a message."""
        pairs = zip(self.names, self.split(x[None]), strict=True)
        return describe({name: value[0] for name, value in pairs})


def integer_range(dtype: str) -> tuple[int, int]:
    """Return the least and greatest values of a discrete dtype that a float holds exactly."""
    if dtype == "bool":
        return 0, 1
    return max(np.iinfo(dtype).min, -(2**53)), min(np.iinfo(dtype).max, 2**53)


def describe(point: Mapping[str, Any]) -> str:
    """Write a point out for a message."""
    return ", ".join(
        f"{name}={np.array2string(np.asarray(value), threshold=40, separator=', ', precision=10)}"
        for name, value in point.items()
    )
