"""The rejection-driven chain for a block of variables, given the others.

h and c may depend on the others' current values, but never on the block's own. They are a fixed
*base* density, moved and stretched by a `Warp`, and a constant that follows π at a few fixed
points.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pymc_rdim.budgets import Allowance
from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.kernels import rejection
from pymc_rdim.exact.moves import LocalMove, Walkers, first_stride
from pymc_rdim.exact.proposals import Density
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng, log_sum_exp

# The state stays put after this many trials. Whether that happens does not depend on the block's
# own value, so the chain stays exact.
PATIENCE = 200
BATCH = Allowance(4e-5, 1, 6)  # Trials that are evaluated together, though one may be enough.
BATCHES_AHEAD = 120
WALK_SWEEPS = 3


@dataclass(frozen=True, eq=False)
class Warp:
    """The map that takes a base density's ``centre`` and ``unit`` to ``location`` and ``scale``."""

    centre: Array
    unit: Array
    location: Array
    scale: Array

    @cached_property
    def log_volume(self) -> float:
        """The log determinant of the map."""
        return float(np.log(self.scale / self.unit).sum())

    def forward(self, u: Array) -> Array:
        """Map points of the base density."""
        return self.location + self.scale / self.unit * (u - self.centre)

    def backward(self, x: Array) -> Array:
        """Undo `forward`."""
        return self.centre + self.unit / self.scale * (x - self.location)


@dataclass(frozen=True, eq=False)
class BlockEnvelope:
    """A base density, and the rule for c.

    Attributes
    ----------
    anchors, offset
        c is the mean of π/h at these points of the base, times ``exp(offset)``. So it follows the
        scale of π exactly.
    population : array, optional
        Draws from the base, if local moves are to be cycled with the trials.
    """

    base: Density
    anchors: Array
    offset: float
    population: Array | None

    @cached_property
    def _log_base_at_anchors(self) -> Array:
        return self.base.log_density(self.anchors) + np.log(len(self.anchors))

    def log_c(self, warp: Warp, anchor_logps: Array) -> float:
        """Return the constant, given log π at the warped anchors. If π is zero there, so is c."""
        level = log_sum_exp(anchor_logps - self._log_base_at_anchors) + warp.log_volume
        return float(level + self.offset) if np.isfinite(level) else -np.inf


class BlockChain:
    """Updates a block. ``posterior`` is its density at the others' current values.

    Parameters
    ----------
    log_c : float, optional
        The user's constant, in place of one that follows the others.
    """

    def __init__(
        self, posterior: Posterior, envelope: BlockEnvelope, rng: Rng, log_c: float | None
    ) -> None:
        self._posterior, self._envelope, self._rng, self._log_c = posterior, envelope, rng, log_c
        self._batches = self._draw_batches()

    def _draw_batches(self) -> Iterator[tuple[Array, Array, Array]]:
        base, size = self._envelope.base, BATCH.at(self._posterior.cost)
        ahead = 1 if base.reads_model else BATCHES_AHEAD
        while True:
            u = base.sample(self._rng, ahead * size)
            columns = u, base.log_density(u), -self._rng.standard_exponential(len(u))
            yield from zip(*(np.split(column, ahead) for column in columns), strict=True)

    def update(self, x: Array, warp: Warp) -> tuple[Array, dict[str, Any]]:
        """Make one transition from x; return the new state and the statistics."""
        posterior, envelope, rng = self._posterior, self._envelope, self._rng
        x = posterior.space.dequantised(posterior.wrapped(x), rng)
        # The state and the anchors are evaluated along with the first trials.
        known = (
            x[None] if self._log_c is not None else np.vstack([x, warp.forward(envelope.anchors)])
        )
        n_trials = n_nan = 0
        accepted, log_probability, candidate = False, -np.inf, -np.inf
        while n_trials < PATIENCE:
            u, log_base, log_uniform = next(self._batches)
            trials = posterior.space.rounded(warp.forward(u))
            logps = posterior.raw_log_density(np.concatenate([known, trials]))
            if len(known):
                at_known, logps = np.fmax(logps[: len(known)], -np.inf), logps[len(known) :]
                log_c = envelope.log_c(warp, at_known[1:]) if self._log_c is None else self._log_c
                logp, known = at_known[0], known[:0]
                current = self._log_ratio(warp, x, logp)
            log_ratios = logps - log_base + warp.log_volume
            kept = np.flatnonzero(rejection.is_kept(log_ratios, log_c, log_uniform))
            used = kept[0] + 1 if kept.size else len(u)
            n_trials, n_nan = n_trials + used, n_nan + np.isnan(logps[:used]).sum()
            if kept.size:
                candidate = log_ratios[kept[0]]
                accepted, log_probability = rejection.transition(
                    current, candidate, log_c, -rng.standard_exponential()
                )
                if accepted:
                    x, logp, current = trials[kept[0]], logps[kept[0]], candidate
                break
        walk_acceptance = np.nan
        if envelope.population is not None:
            x, logp, walk_acceptance = self._walk(warp, envelope.population, x, logp)
            current = self._log_ratio(warp, x, logp)
        return x, {
            "rdim_accepted": accepted,
            "rdim_acceptance_probability": np.exp(log_probability),
            "rdim_dominated": current <= log_c,
            "rdim_log_weight": np.fmax(current - log_c, -np.inf),
            "rdim_candidate_log_weight": np.fmax(candidate - log_c, -np.inf),
            "rdim_n_trials": n_trials,
            "rdim_n_nan": n_nan,
            "rdim_log_ratio_sum": np.nan,
            "rdim_log_c": log_c,
            "rdim_walk_acceptance": walk_acceptance,
            "rdim_path_length": 0,
            "rdim_walker": 0,
            "rdim_diverging": False,
        }

    def _walk(
        self, warp: Warp, population: Array, x: Array, logp: float
    ) -> tuple[Array, float, float]:
        """Make local moves; return the state, its log density, and the share accepted."""
        frame = Ellipsoid.upright(warp.location, warp.scale)
        move = LocalMove(warp.forward(population), frame, first_stride(len(x)))
        walkers, shares = Walkers(x[None], np.array([logp])), []
        for _ in range(WALK_SWEEPS):
            walkers, outcome = move.sweep(self._posterior, walkers, self._rng)
            shares.append(outcome.acceptance[0])
        return walkers.x[0], walkers.logp[0], float(np.mean(shares))

    def _log_ratio(self, warp: Warp, x: Array, logp: float) -> float:
        if logp == -np.inf:
            return -np.inf
        return logp - self._envelope.base.log_density(warp.backward(x[None]))[0] + warp.log_volume
