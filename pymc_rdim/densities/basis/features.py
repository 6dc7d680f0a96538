"""Smooth functions of some coordinates, by which others' location and scale vary.

An *atom* is a function of one standardised coordinate, and a *feature* is a product of two atoms.
"""

from dataclasses import dataclass

import numpy as np

from pymc_rdim.numerics import Array
from pymc_rdim.storage import stored

# Stored envelopes hold only the atoms' numbers, so all of these are part of the file format.
KNOTS = (-2.0, -1.0, 0.0, 1.0, 2.0)  # Where the bends and steps lie, in standard deviations.
SOFT_RANGE = 4  # The soft atom is linear over about this many, and logarithmic beyond.
STEP_SHARPNESS = 2.2  # A step rises from 0.1 to 0.9 between the knots on either side of its own.
# The kinds of atom. A level is the indicator of one value of an integer.
LINEAR, SOFT, SQUARE = 0, 1, 2
BENDS, STEPS, LEVELS = range(3, 8), range(8, 13), range(13, 25)
KINDS = 25
ONE = -1  # The constant atom.

MAX_EXPONENT = 700  # Just short of overflow.


def atom(coordinate: int, kind: int) -> int:
    """Return the number of an atom."""
    return coordinate * KINDS + kind


def coordinate_of(number: int) -> int:
    """Return the coordinate that an atom is a function of."""
    return number // KINDS


class Atoms(dict[int, Array]):
    """The atoms of standardised values with shape (coordinate, draw), computed when first used."""

    def __init__(self, values: Array) -> None:
        super().__init__({ONE: np.ones(values.shape[1])})
        self.standard = values

    def __missing__(self, number: int) -> Array:
        coordinate, kind = divmod(number, KINDS)
        y = self.standard[coordinate]
        if kind == LINEAR:
            result = y
        elif kind == SOFT:
            result = SOFT_RANGE * np.arcsinh(y / SOFT_RANGE)
        elif kind == SQUARE:
            result = y**2
        elif kind in BENDS:
            # Bends and steps flatten exponentially, as effects do with a log scale's square.
            shifted = 2 * (y - KNOTS[kind - BENDS[0]])
            result = np.maximum(shifted, 0) + np.log(1 + np.exp(-np.abs(shifted)))
        elif kind in STEPS:
            below = STEP_SHARPNESS * (KNOTS[kind - STEPS[0]] - y)
            result = 1 / (1 + np.exp(np.minimum(below, MAX_EXPONENT)))
        else:
            result = (y == kind - LEVELS[0]).astype(float)
        self[number] = result
        return result

    def features(self, pairs: Array) -> Array:
        """Return the products of pairs of atoms, with shape (feature, draw)."""
        result = np.empty((len(pairs), self.standard.shape[1]))
        for row, (left, right) in zip(result, pairs.tolist(), strict=True):
            np.multiply(self[left], self[right], out=row)
        return result


@stored("Regression")
@dataclass(frozen=True, eq=False)
class Regression:
    """Linear combinations of features: ``coefficients`` has one column for each pair of atoms."""

    pairs: Array
    coefficients: Array

    def __call__(self, atoms: Atoms) -> Array:
        """Return the predictions, with draws on the last axis."""
        return self.coefficients @ atoms.features(self.pairs)
