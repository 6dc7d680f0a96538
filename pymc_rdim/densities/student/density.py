"""The multivariate Student-t: x = mean + L z √(ν / χ²), for a standard normal z and ν degrees.

Its density is proportional to (1 + r² / ν)^(−(ν + d) / 2), where r = |L⁻¹ (x − mean)|.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.proposals import Density
from pymc_rdim.numerics import Array, Rng, log_student
from pymc_rdim.storage import stored

THINNEST = 1e-12  # Of the mean's size: thousands of floats then lie within a standard deviation.


@stored("StudentT")
@dataclass(frozen=True, eq=False)
class StudentT(Density):
    """A multivariate Student-t whose scale matrix has the lower Cholesky factor ``factor``."""

    mean: Array
    factor: Array
    df: float

    @classmethod
    def from_frame(cls, mean: Array, frame: Array, df: float) -> "StudentT":
        """Build one from any square root of the scale matrix, without squaring its condition."""
        factor = np.linalg.qr(frame.T, mode="r").T
        return cls(mean, factor * np.where(np.diag(factor) < 0, -1, 1), float(df)).resolvable()

    def resolvable(self) -> "StudentT":
        """Widen any direction so thin that rounded draws would not follow h."""
        shortfall = np.maximum(THINNEST * np.abs(self.mean) - np.diag(self.factor), 0)
        return StudentT(self.mean, self.factor + np.diag(shortfall), self.df)

    @cached_property
    def _whitener(self) -> Array:
        return scipy.linalg.lapack.dtrtri(self.factor, lower=1)[0].T

    @cached_property
    def log_volume(self) -> float:
        """The log determinant of the factor."""
        return float(np.log(np.diag(self.factor)).sum())

    @property
    def cost(self) -> float:
        """A rough count of seconds to evaluate one point."""
        nanoseconds = 30 + 4 * len(self.mean) + 0.1 * self.factor.size
        return 1e-9 * nanoseconds

    @property
    def frame(self) -> Ellipsoid:
        """The frame in which it is standard."""
        return Ellipsoid.from_root(self.mean, self.factor)

    def widened(self, scale: float, df: float) -> "StudentT":
        """Return a copy with its scale multiplied and new degrees of freedom."""
        return StudentT(self.mean, self.factor * scale, df)

    def whiten(self, x: Array) -> Array:
        """Return the rows in standard coordinates."""
        return (x - self.mean) @ self._whitener

    def squared_radius(self, x: Array) -> Array:
        """Return each row's squared Mahalanobis distance."""
        z = self.whiten(x)
        return np.einsum("ij,ij->i", z, z)

    def sample(self, rng: Rng, size: int) -> Array:
        """Return independent draws, one in each row."""
        z = rng.standard_normal((size, len(self.mean)))
        z *= np.sqrt(self.df / rng.chisquare(self.df, (size, 1)))
        return self.mean + z @ self.factor.T

    def log_density(self, x: Array) -> Array:
        """Return the log density of each row."""
        return log_student(self.squared_radius(x), self.df, len(self.mean)) - self.log_volume
