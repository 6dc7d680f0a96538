"""The rejection-driven chain for a block of variables, given the others."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pymc_rdim.exact.block_envelope import Conditional, Warp
from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.kernels import rejection
from pymc_rdim.exact.moves import Walkers, sweep
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.exact.settings import LocalMove
from pymc_rdim.fit.block import Learner
from pymc_rdim.numerics import Array, Rng

# The state stays put after this many trials. Whether that happens does not depend on the block's
# own value, so the chain stays exact.
PATIENCE = 200
WALK_SWEEPS = 3
REFITS = (24, 100, 400, 1600, 6400)


class BlockChain:
    """Updates a block, and until `freeze` learns how its envelope should follow the others.

    Parameters
    ----------
    set_others : callable
        Makes ``problem`` the density given these values of the other variables.
    log_c : float, optional
        The user's constant, in place of one that follows the others.
    """

    def __init__(
        self,
        problem: Problem,
        conditional: Conditional,
        set_others: Callable[[Sequence[Array]], None],
        rng: Rng,
        adapt: bool,
        log_c: float | None,
    ) -> None:
        self._problem, self._set_others, self._rng, self._log_c = problem, set_others, rng, log_c
        self._learner = Learner(problem, conditional, set_others, rng) if adapt else None
        self._updates, self._is_given = 0, not adapt
        self._adopt(conditional)

    def _adopt(self, conditional: Conditional) -> None:
        # Batches drawn under an older envelope are dropped with it.
        self._conditional, self._batches = conditional, self._draw_batches(conditional)

    def _draw_batches(self, conditional: Conditional) -> Iterator[tuple[Array, Array, Array]]:
        size = self._problem.affordable(4e-5, 1, 6)
        # The user's h may be in a variable's own space, whose bounds move with the others.
        ahead = 1 if self._is_given else 120
        while True:
            u = conditional.base.sample(self._rng, ahead * size)
            columns = u, conditional.base.log_density(u), -self._rng.standard_exponential(len(u))
            yield from zip(*(np.split(column, ahead) for column in columns), strict=True)

    def freeze(self) -> None:
        """Stop learning."""
        if self._learner is not None:
            self._learner.refit()
            self._adopt(self._learner.conditional)
            self._learner = None

    def _warp(self, others: Sequence[Array]) -> Warp:
        self._updates += 1
        if self._learner is not None and self._updates in REFITS:
            self._learner.refit()
            self._learner.search(others)
            self._adopt(self._learner.conditional)
        self._set_others(others)
        period = 1 if self._updates < REFITS[0] else 8 if self._problem.is_costly else 3
        if self._learner is not None and self._updates % period == 0:
            return self._learner.measure(others)
        return self._conditional.warp(others)

    def update(self, x: Array, others: Sequence[Array]) -> tuple[Array, dict[str, Any]]:
        """Make one transition from x; return the new state and the statistics."""
        problem, space, rng = self._problem, self._problem.space, self._rng
        warp = self._warp(others)
        conditional = self._conditional
        x = space.wrapped(x, problem.angle_centre) + space.is_integer * (rng.random(len(x)) - 0.5)
        known = x[None]
        if self._log_c is None:
            known = np.concatenate([known, warp.forward(conditional.anchors)])
        n_trials = n_nan = 0
        accepted, log_probability, candidate = False, -np.inf, -np.inf
        while n_trials < PATIENCE:
            u, log_base, log_uniform = next(self._batches)
            trials = space.rounded(warp.forward(u))
            logps = problem.raw_log_density(np.concatenate([known, trials]))
            if len(known):
                fixed, logps, known = (
                    np.fmax(logps[: len(known)], -np.inf),
                    logps[len(known) :],
                    known[:0],
                )
                log_c = conditional.log_c(warp, fixed[1:]) if self._log_c is None else self._log_c
                logp, current = fixed[0], self._log_weight(warp, x, fixed[0], log_c)
            log_weights = logps - log_base + warp.log_volume - log_c
            kept = np.flatnonzero(rejection.is_kept(log_weights, log_uniform))
            used = kept[0] + 1 if kept.size else len(u)
            n_trials, n_nan = n_trials + used, n_nan + np.isnan(logps[:used]).sum()
            if kept.size:
                candidate = log_weights[kept[0]]
                accepted, log_probability = rejection.transition(
                    current, candidate, -rng.standard_exponential()
                )
                if accepted:
                    x, logp, current = trials[kept[0]], logps[kept[0]], candidate
                break
        share = np.nan
        if conditional.needs_walk:
            x, logp, share = self._walk(warp, x, logp)
            current = self._log_weight(warp, x, logp, log_c)
        return x, {
            "rdim_accepted": accepted,
            "rdim_acceptance_probability": np.exp(log_probability),
            "rdim_dominated": current <= 0,
            "rdim_log_weight": current,
            "rdim_candidate_log_weight": candidate,
            "rdim_n_trials": n_trials,
            "rdim_n_nan": n_nan,
            "rdim_log_ratio_sum": np.nan,
            "rdim_log_c": log_c,
            "rdim_walk_acceptance": share,
            "rdim_path_length": 0,
            "rdim_walker": 0,
            "rdim_diverging": False,
        }

    def _walk(self, warp: Warp, x: Array, logp: float) -> tuple[Array, float, float]:
        """Make local moves; return the state, its log density, and the share accepted."""
        frame = Ellipsoid.upright(warp.location, warp.scale)
        move = LocalMove(warp.forward(self._conditional.population), frame, 1.7 / np.sqrt(len(x)))
        walkers, shares = Walkers(x[None], np.array([logp])), []
        for _ in range(WALK_SWEEPS):
            walkers, outcome = sweep(self._problem, move, walkers, self._rng)
            shares.append(outcome.acceptance[0])
        return walkers.x[0], walkers.logp[0], float(np.mean(shares))

    def _log_weight(self, warp: Warp, x: Array, logp: float, log_c: float) -> float:
        if logp == -np.inf:
            return -np.inf
        log_base = self._conditional.base.log_density(warp.backward(x[None]))[0]
        return logp - log_base + warp.log_volume - log_c
