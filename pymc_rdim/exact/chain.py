"""The rejection-driven chain under a frozen envelope, alone or cycled with a local move.

The first is section 2.3.4 of Tierney (1994), and the second the hybrid kernel of section 2.4. A
state keeps the W that it arrived with. If a move takes it elsewhere, W is drawn again.
"""

import numpy as np

from pymc_rdim.exact.kernels import rejection
from pymc_rdim.exact.moves import Move, Walkers
from pymc_rdim.exact.trials import InnerLoop, Kept, Trials
from pymc_rdim.numerics import Array, Rng

Draws = dict[str, Array]

# A batch costs little more than a point, so a hybrid chain is several walkers. They are recorded
# one after another, in blocks of about a default run's length, which each of these counts divides.
WALKERS, COSTLY_WALKERS, BLOCK_DRAWS = (16, 24, 36, 48), 4, 1008
# Trials keep walkers nearly independent, so this many times the fewest can share a block.
CROWD = 3
SETTLING_TIMES = 1.5  # Autocorrelation times that walkers run for before they are recorded.
STEP_SECONDS = 1e-4  # What a step of all the walkers costs, apart from the model.
STICKY_START = np.log(10.0)  # A start whose W exceeds c by this much would hold the chain.


def settling_cycles(autocorrelation_time: float) -> int:
    """Return how long walkers take to forget a start that is only roughly a draw."""
    return int(2 + SETTLING_TIMES * autocorrelation_time)


class Chain:
    """One chain. Until `restart` places it, it starts from rough draws of π.

    Parameters
    ----------
    autocorrelation_time : float
        Expected of the chain with its move.
    least_batch : int
        The fewest trials to evaluate together.

    Attributes
    ----------
    draws_made : float
        So far, including those that were never handed out.
    block_draws : int
        How many its walkers make before any is handed out.
    """

    def __init__(
        self,
        loop: InnerLoop,
        move: Move | None,
        autocorrelation_time: float,
        rng: Rng,
        least_batch: int,
    ) -> None:
        self._loop, self._move, self._time = loop, move, autocorrelation_time
        trial_rng, self._rng = rng.spawn(2)
        self._trials = Trials(loop, trial_rng, least_batch)
        self._walkers: Walkers | None = None
        self._log_ratio = -np.inf
        self._ready: list[Draws] = []
        self._cycles, self.draws_made, self.block_draws = 0, 0.0, BLOCK_DRAWS

    def restart(self, x: Array) -> None:
        """Put the chain at a point, as a single walker."""
        posterior = self._loop.posterior
        x = posterior.space.dequantised(posterior.wrapped(x), self._rng)
        self._walkers, self._ready = Walkers.at(posterior, x[None]), []
        if self._move is None:
            (self._log_ratio,) = self._weigh(self._walkers)

    def forget_start(self, unless_dominated: bool) -> None:
        """Go back to rough draws of π, as a start far in a tail would hold the chain."""
        is_sticky = self._log_ratio > self._loop.log_c + STICKY_START
        if self._move is not None or is_sticky or not unless_dominated:
            self._walkers, self._log_ratio, self._ready = None, -np.inf, []

    def run(self, count: int, later: int = 0) -> Draws:
        """Make this many transitions, with ``later`` to follow; return ``x`` and the statistics."""
        if self._move is None:
            return self._by_trials(count, later)
        while (missing := count - sum(len(block["x"]) for block in self._ready)) > 0:
            self._ready.append(self._block(self._move, missing))
        joined = {n: np.concatenate([block[n] for block in self._ready]) for n in self._ready[0]}
        self._ready = [{name: values[count:] for name, values in joined.items()}]
        return {name: values[:count] for name, values in joined.items()}

    def few_draws(self, count: int, burn_in: int) -> Walkers:
        """Return about this many draws of a new chain, without running a whole block."""
        if self._move is None:
            draws = self._by_trials(burn_in + count, 0)
            return Walkers(draws["x"][burn_in:], draws["lp"][burn_in:])
        rounds = [self._settled(self._move)]
        while len(rounds) * len(rounds[0].x) < count:
            rounds.append(self.cycle(self._move, rounds[-1])[0])
        return Walkers.joined(rounds)

    def cycle(self, move: Move, walkers: Walkers) -> tuple[Walkers, Draws]:
        """Make the local moves, and then offer each walker a trial if one is due."""
        outcomes = []
        for _ in range(move.sweeps):
            walkers, outcome = move.sweep(self._loop.posterior, walkers, self._rng)
            outcomes.append(outcome)
        self._cycles += 1
        self.draws_made += len(walkers.x) / move.cycles
        is_due = self._cycles % move.trial_period == 0
        walkers, draws = self._with_trials(walkers) if is_due else self._without_trials(walkers)
        return walkers, draws | {
            "rdim_walker": np.arange(len(walkers.x)),
            "rdim_walk_acceptance": np.mean([outcome.acceptance for outcome in outcomes], axis=0),
            "rdim_diverging": np.any([outcome.diverged for outcome in outcomes], axis=0),
        }

    def _with_trials(self, walkers: Walkers) -> tuple[Walkers, Draws]:
        current, kept = self._weigh(walkers), self._trials.take(len(walkers.x))
        accepted, log_probability = rejection.transition(
            current, kept.log_ratio, self._loop.log_c, kept.log_uniform
        )
        walkers = Walkers(kept.x, kept.logp).where(accepted, walkers)
        log_ratios = np.where(accepted, kept.log_ratio, current)
        return walkers, self._recorded(walkers, log_ratios, kept, accepted, log_probability)

    def _without_trials(self, walkers: Walkers) -> tuple[Walkers, Draws]:
        unknown, none = np.full(len(walkers.x), np.nan), np.zeros(len(walkers.x), int)
        kept = Kept(*walkers, unknown, unknown, none, none, np.full(len(none), -np.inf))
        return walkers, self._recorded(walkers, unknown, kept, none.astype(bool), unknown)

    def _weigh(self, walkers: Walkers) -> Array:
        """Return log W, which is +inf where h cannot reach a state, and −inf where π is zero."""
        is_possible = walkers.logp > -np.inf
        if not is_possible.any():
            return walkers.logp
        log_h = self._loop.proposal.weigh(self._rng, walkers.x)
        return np.where(is_possible, np.fmin(walkers.logp - log_h, np.inf), -np.inf)

    def _by_trials(self, count: int, later: int) -> Draws:
        """Run a chain with no move. With no state yet, its first trial is accepted outright."""
        kept, log_c = self._trials.take(count, later), self._loop.log_c
        self.draws_made += count
        start = self._walkers or Walkers(kept.x[:1], kept.logp[:1])
        held = Walkers.joined([start, Walkers(kept.x, kept.logp)])
        log_ratios = np.r_[self._log_ratio, kept.log_ratio]
        states = rejection.transitions(log_ratios, log_c, kept.log_uniform)
        before, after = states[:-1], states[1:]
        self._walkers, self._log_ratio = held.take(after[-1:]), log_ratios[after[-1]]
        log_probability = rejection.log_acceptance(log_ratios[before], kept.log_ratio, log_c)
        accepted = after != before
        return self._recorded(held.take(after), log_ratios[after], kept, accepted, log_probability)

    def _block(self, move: Move, missing: int) -> Draws:
        """Run the walkers side by side; return their draws one walker after another."""
        walkers, rounds = self._walkers or self._settled(move), []
        for _ in range(self.block_draws // len(walkers.x) if len(walkers.x) > 1 else missing):
            has_left = np.zeros(len(walkers.x), bool)
            for _ in range(move.cycles):
                walkers, draws = self.cycle(move, walkers)
                has_left |= draws["rdim_accepted"]
            rounds.append(draws | {"rdim_accepted": has_left})
        self._walkers = walkers
        return {n: np.concatenate(np.stack([r[n] for r in rounds], axis=1)) for n in rounds[0]}

    def _settled(self, move: Move) -> Walkers:
        """Start walkers from the move's own points or from trials, and run until they forget it."""
        posterior = self._loop.posterior
        counts = (COSTLY_WALKERS,) if posterior.runs_user_code else WALKERS
        settling = settling_cycles(self._time)

        def seconds(count: int) -> float:
            batch = posterior.call_cost + STEP_SECONDS + count * posterior.cost
            return (settling + BLOCK_DRAWS / count) * batch

        if (starts := move.starts(self._rng, min(counts, key=seconds))) is not None:
            walkers = Walkers.at(posterior, starts)
        else:
            kept = self._trials.take(CROWD * counts[0])
            walkers = Walkers(kept.x, kept.logp)
        for _ in range(settling * move.cycles):
            walkers, _ = self.cycle(move, walkers)
        return walkers

    def _recorded(
        self, states: Walkers, log_ratios: Array, kept: Kept, accepted: Array, log_chance: Array
    ) -> Draws:
        count = len(accepted)
        return {
            "x": states.x,
            "lp": states.logp,
            "rdim_log_weight": log_ratios - self._loop.log_c,
            "rdim_dominated": log_ratios <= self._loop.log_c,
            "rdim_accepted": accepted,
            "rdim_acceptance_probability": np.exp(log_chance),
            "rdim_candidate_log_weight": kept.log_ratio - self._loop.log_c,
            "rdim_n_trials": kept.n_trials,
            "rdim_n_nan": kept.n_nan,
            "rdim_log_ratio_sum": kept.log_ratio_sum,
            "rdim_path_length": np.full(count, self._loop.proposal.steps),
            "rdim_walk_acceptance": np.full(count, np.nan),
            "rdim_walker": np.zeros(count, int),
            "rdim_diverging": np.zeros(count, bool),
        }
