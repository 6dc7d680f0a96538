"""Student-t densities."""

from dataclasses import dataclass
from functools import cached_property
from math import lgamma, log, pi

import numpy as np
import scipy

from pymc_rdim.numerics import Array, Rng


def log_student(squared_radius: Array, df: float, size: int) -> Array:
    """Return the standard Student-t log density at a squared distance from the centre."""
    constant = lgamma((df + size) / 2) - lgamma(df / 2) - size / 2 * log(df * pi)
    return constant - (df + size) / 2 * np.log(1 + squared_radius / df)


@dataclass(frozen=True, eq=False)
class StudentT:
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
        shortfall = np.maximum(1e-12 * np.abs(self.mean) - np.diag(self.factor), 0)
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
        return 1e-9 * (30 + 4 * len(self.mean) + 0.1 * self.factor.size)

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


@dataclass(frozen=True, eq=False)
class Independent:
    """Independent Student-t coordinates; those marked ``boxed`` are nearly uniform on ± scale."""

    centre: Array
    scale: Array
    boxed: Array

    DF = 5.0
    BOXED_SHARE = 0.98

    @property
    def cost(self) -> float:
        """A rough count of seconds to evaluate one point."""
        return 2e-8 * len(self.centre)

    def sample(self, rng: Rng, size: int) -> Array:
        """Return independent draws, one in each row."""
        z = rng.standard_t(self.DF, (size, len(self.centre)))
        uniform = rng.uniform(-1, 1, (size, self.boxed.sum()))
        inside = rng.random(uniform.shape) < self.BOXED_SHARE
        z[:, self.boxed] = np.where(inside, uniform, z[:, self.boxed])
        return self.centre + self.scale * z

    def log_density(self, x: Array) -> Array:
        """Return the log density of each row."""
        z = (x - self.centre) / self.scale
        parts = log_student(z**2, self.DF, 1)
        box = np.where(np.abs(z[:, self.boxed]) <= 1, log(self.BOXED_SHARE / 2), -np.inf)
        parts[:, self.boxed] = np.logaddexp(box, parts[:, self.boxed] + log(1 - self.BOXED_SHARE))
        return parts.sum(axis=1) - np.log(self.scale).sum()

    def gradient(self, x: Array) -> Array:
        """Return the gradient of the log density, but for the boxed coordinates."""
        z = (x - self.centre) / self.scale
        return -(self.DF + 1) * z / (self.DF + z**2) / self.scale * ~self.boxed
