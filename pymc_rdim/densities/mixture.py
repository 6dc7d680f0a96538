"""A weighted sum of densities."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from pymc_rdim.exact.proposals import Density
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng, log_sum_exp
from pymc_rdim.storage import stored


@stored("Mixture")
@dataclass(frozen=True, eq=False)
class Mixture(Density):
    """A weighted sum of densities."""

    components: tuple[Density, ...]
    weights: Array

    @classmethod
    def of(cls, parts: Iterable[tuple[float, Density]]) -> "Mixture":
        """Combine weighted densities, with nested mixtures flattened and the weights normalised."""
        weights: dict[Density, float] = {}
        for weight, part in parts:
            inner = part.parts() if type(part) is Mixture else [(1.0, part)]
            for share, component in inner:
                if weight * share > 0:
                    weights[component] = weights.get(component, 0.0) + weight * share
        values = np.array(list(weights.values()))
        return cls(tuple(weights), values / values.sum())

    def parts(self) -> list[tuple[float, Density]]:
        """Return (weight, component) pairs."""
        return list(zip(self.weights, self.components, strict=True))

    @property
    def cost(self) -> float:
        """A rough count of seconds to evaluate one point."""
        return sum(component.cost for component in self.components)

    @property
    def reads_model(self) -> bool:
        """Whether any component changes with the model's other variables."""
        return any(component.reads_model for component in self.components)

    def bound(self, posterior: Posterior) -> "Mixture":
        """Return it with any part of the model that a component reads."""
        if not self.reads_model:
            return self
        return replace(self, components=tuple(part.bound(posterior) for part in self.components))

    def __str__(self) -> str:
        counts = Counter(map(str, self.components))
        return " + ".join(f"{count} {kind}" for kind, count in counts.items())

    def sample(self, rng: Rng, size: int) -> Array:
        """Return independent draws, one in each row."""
        counts = zip(self.components, rng.multinomial(size, self.weights), strict=True)
        draws = np.concatenate(
            [component.sample(rng, count) for component, count in counts if count]
        )
        return draws[rng.permutation(size)]

    def log_parts(self, x: Array) -> Array:
        """Return the weighted log density of each component, with shape (component, row)."""
        return np.array([np.log(weight) + part.log_density(x) for weight, part in self.parts()])

    def log_density(self, x: Array) -> Array:
        """Return the log density of each row."""
        return log_sum_exp(self.log_parts(x), axis=0)
