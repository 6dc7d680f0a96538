"""A triangular transport: each coordinate's location and scale depend on those before it.

    yⱼ = mⱼ(y₁ … yⱼ₋₁) + sⱼ(y₁ … yⱼ₋₁) · rⱼ,   so   h(y) = Π pⱼ(rⱼ) / sⱼ,

for independent residuals rⱼ with densities pⱼ. That is a Knothe–Rosenblatt map (Parno and Marzouk,
2018), or one layer of an autoregressive flow (Papamakarios, Pavlakou and Murray, 2017).
"""

from dataclasses import dataclass, replace

import numpy as np

from pymc_rdim.densities.basis.features import ONE, Atoms, Regression
from pymc_rdim.densities.basis.shapes import Shapes
from pymc_rdim.densities.triangular.table import Table
from pymc_rdim.exact.proposals import Density
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.storage import stored

MAX_LOG_SCALE = 25.0  # Far out, a regression for log s would overflow. Part of the file format.


@stored("Triangular")
@dataclass(frozen=True, eq=False)
class Triangular(Density):
    """The density of y = (x[order] − centre) / scale, built one coordinate at a time.

    If ``blend`` is given, the first coordinate first has ``x[order][1:] @ blend`` added to it, so
    that a direction that is no coordinate can drive the rest.

    The leading coordinates may be integers drawn from ``table``. Each later one is
    ``location(earlier) + exp(log_scale(earlier)) · r``, with r from its row of ``shapes``.
    """

    order: Array
    centre: Array
    scale: Array
    table: Table | None
    locations: tuple[Regression, ...]
    log_scales: tuple[Regression, ...]
    shapes: Shapes
    blend: Array | None = None

    @property
    def cost(self) -> float:
        """A rough count of seconds to evaluate one point."""
        features = sum(len(part.pairs) for part in self.locations + self.log_scales)
        nanoseconds = 80 * len(self.order) + 4 * features
        return 1e-9 * nanoseconds

    @property
    def _tabulated(self) -> int:
        return len(self.order) - len(self.locations)

    def widened(self, scale: float) -> "Triangular":
        """Return a copy with every residual's scale multiplied."""
        log_scales = []
        for part in self.log_scales:
            is_intercept = (part.pairs == ONE).all(axis=1)
            shift = np.where(is_intercept, np.log(scale), 0.0)
            log_scales.append(Regression(part.pairs, part.coefficients + shift))
        return replace(self, log_scales=tuple(log_scales))

    def _log_scale(self, index: int, atoms: Atoms) -> Array:
        return self.log_scales[index](atoms).clip(-MAX_LOG_SCALE, MAX_LOG_SCALE)

    def sample(self, rng: Rng, size: int) -> Array:
        """Return independent draws, one in each row."""
        first = self._tabulated
        y = np.empty((len(self.order), size))
        if self.table is not None:
            integers = self.table.sample(rng, size)
            y[:first] = ((integers - self.centre[:first]) / self.scale[:first]).T
        atoms = Atoms(y)
        with np.errstate(all="ignore"):
            for i, residual in enumerate(self.shapes.sample(rng, size)):
                location = self.locations[i](atoms)
                y[first + i] = location + np.exp(self._log_scale(i, atoms)) * residual
            x = self.centre + self.scale * y.T
        x[:, :first] = np.rint(x[:, :first]) + rng.uniform(-0.5, 0.5, (size, first))
        if self.blend is not None:
            x[:, 0] -= x[:, 1:] @ self.blend
        return x[:, np.argsort(self.order)]

    def log_density(self, x: Array) -> Array:
        """Return the log density of each row."""
        first, x = self._tabulated, x[:, self.order]
        x[:, :first] = np.rint(x[:, :first])
        if self.blend is not None:
            x[:, 0] += x[:, 1:] @ self.blend
        total = np.full(len(x), -np.log(self.scale[first:]).sum())
        with np.errstate(all="ignore"):
            if self.table is not None:
                total += self.table.log_mass(np.nan_to_num(x[:, :first]))
            y = np.ascontiguousarray(((x - self.centre) / self.scale).T)
            atoms, residuals = Atoms(y), np.empty((len(self.locations), len(x)))
            for i, location in enumerate(self.locations):
                log_scale = self._log_scale(i, atoms)
                residuals[i] = (y[first + i] - location(atoms)) * np.exp(-log_scale)
                total -= log_scale
            total += self.shapes.log_density(residuals).sum(axis=0)
        return np.where(np.isnan(total), -np.inf, total)
