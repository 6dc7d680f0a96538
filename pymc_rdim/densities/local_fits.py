"""Envelopes that were fitted to separate modes, added together: c·h = Σ cₖ hₖ.

Each keeps its own kind of trial. A trial from one is weighed by all, with 1/W = Σ αₖ / Wₖ, which is
the balance heuristic of Veach and Guibas (1995). It holds for paths too, with the others' Wₖ drawn
by running theirs backwards.
"""

from dataclasses import dataclass, replace

import numpy as np

from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.exact.moves import Move, Outcome, Walkers
from pymc_rdim.exact.proposals import POINT, Density, Path, Proposal
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng, log_sum_exp
from pymc_rdim.storage import stored


@stored("LocalFits")
@dataclass(frozen=True, eq=False)
class LocalFits(Mixture):
    """A mixture in which each component starts a path of its own."""

    kind = "local fits"

    paths: tuple[Path, ...]

    def bound(self, posterior: Posterior) -> "LocalFits":
        """Return it with any part of the model that a component reads."""
        return replace(self, components=tuple(part.bound(posterior) for part in self.components))

    def proposal(self, posterior: Posterior, path: Path = POINT) -> Proposal:
        """Return the components' trials, mixed."""
        pairs = zip(self.components, self.paths, strict=True)
        return _Mixed(tuple(part.proposal(posterior, own) for part, own in pairs), self.weights)

    def as_head_start(self, coordinates: Array | None = None) -> Density | None:
        """Return the mixture of the components' own."""
        parts = [(weight, part.as_head_start(coordinates)) for weight, part in self.parts()]
        usable = [(weight, part) for weight, part in parts if part is not None]
        return Mixture.of(usable) if usable else None


@dataclass(frozen=True, eq=False)
class _Mixed:
    parts: tuple[Proposal, ...]
    weights: Array

    @property
    def cost(self) -> float:
        return sum(part.cost for part in self.parts)

    @property
    def steps(self) -> int:
        return max(part.steps for part in self.parts)

    def draw(self, rng: Rng, count: int) -> tuple[Array, Array]:
        drawn, log_hs = [], []
        for source, own_count in zip(self.parts, rng.multinomial(count, self.weights), strict=True):
            if own_count:
                x, own = source.draw(rng, own_count)
                drawn.append(x)
                log_hs.append(
                    [own if part is source else part.weigh(rng, x) for part in self.parts]
                )
        order = rng.permutation(count)
        return np.concatenate(drawn)[order], self._summed(np.concatenate(log_hs, axis=1))[order]

    def weigh(self, rng: Rng, x: Array) -> Array:
        return self._summed(np.array([part.weigh(rng, x) for part in self.parts]))

    def _summed(self, log_hs: Array) -> Array:
        return log_sum_exp(np.fmax(log_hs, -np.inf) + np.log(self.weights)[:, None], axis=0)


@stored("LocalFitMoves")
@dataclass(frozen=True, eq=False)
class LocalFitMoves(Move):
    """The components' local moves in turn. Each is of use in its own mode, and valid in all."""

    moves: tuple[Move | None, ...]
    cycles: int = 1

    def bound(self, density: Density) -> "LocalFitMoves":
        """Return each move with its own component."""
        assert isinstance(density, LocalFits)
        pairs = zip(self.moves, density.components, strict=True)
        return replace(self, moves=tuple(move and move.bound(part) for move, part in pairs))

    def sweep(self, posterior: Posterior, walkers: Walkers, rng: Rng) -> tuple[Walkers, Outcome]:
        """Move every walker."""
        acceptances = []
        for move in filter(None, self.moves):
            walkers, outcome = move.sweep(posterior, walkers, rng)
            acceptances.append(outcome.acceptance)
        return walkers, Outcome(np.max(acceptances, axis=0), np.zeros(len(walkers.x), bool))
