"""The rejection step cycled with local moves: Tierney's (1994, section 2.4) hybrid kernel."""

import numpy as np

from pymc_rdim.densities.conditioned import Conditioned
from pymc_rdim.exact.chain import Draws, IndependenceChain, dequantised, statistics
from pymc_rdim.exact.kernels import rejection
from pymc_rdim.exact.moves import Walkers, sweep
from pymc_rdim.exact.paths import Arrival, refresh, weigh
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.exact.trials import Trials
from pymc_rdim.fit.envelope import Envelope
from pymc_rdim.numerics import Array, Rng

# A batch costs little more than a point, so a chain is several walkers, recorded one after another.
# Walkers that disagree then show as a long autocorrelation, and in R-hat.
WALKERS, COSTLY_WALKERS, BLOCK_DRAWS = 16, 4, 1008


class HybridChain:
    """One chain. Until `restart` places it, its walkers start from rough draws of π."""

    def __init__(self, problem: Problem, envelope: Envelope, rng: Rng, least_batch: int) -> None:
        self._problem, self._envelope = problem, envelope
        trial_rng, self._rng = rng.spawn(2)
        self._trials = Trials(problem, envelope, trial_rng, least_batch)
        self._walkers: Walkers | None = None
        self._ready: list[Draws] = []

    def restart(self, x: Array) -> None:
        """Put the chain at a point, as a single walker."""
        x = dequantised(self._problem, self._envelope, x, self._rng)[None]
        self._walkers, self._ready = Walkers(x, self._problem.log_density(x)), []

    def forget_start(self, unless_dominated: bool) -> None:
        """Go back to the walkers that have settled."""
        self._walkers, self._ready = None, []

    def run(self, count: int, later: int = 0) -> Draws:
        """Make this many transitions; return ``x`` and the statistics."""
        while (missing := count - sum(len(block["x"]) for block in self._ready)) > 0:
            walkers = self._settled() if self._walkers is None else self._walkers
            rounds = []
            for _ in range(BLOCK_DRAWS // len(walkers.x) if len(walkers.x) > 1 else missing):
                has_left = np.zeros(len(walkers.x), bool)
                for _ in range(self._envelope.path.cycles):
                    walkers, draws = self._cycle(walkers)
                    has_left |= draws["rdim_accepted"]
                numbers = np.arange(len(has_left))
                rounds.append(draws | {"rdim_accepted": has_left, "rdim_walker": numbers})
            self._walkers = walkers
            self._ready.append(
                {n: np.concatenate(np.stack([r[n] for r in rounds], axis=1)) for n in rounds[0]}
            )
        joined = {n: np.concatenate([block[n] for block in self._ready]) for n in self._ready[0]}
        self._ready = [{name: values[count:] for name, values in joined.items()}]
        return {name: values[:count] for name, values in joined.items()}

    def _settled(self) -> Walkers:
        """Start from trials or from the move's population, and run until that is forgotten."""
        time = self._envelope.report.autocorrelation_time
        count = COSTLY_WALKERS if self._problem.runs_user_code else WALKERS
        if (move := self._envelope.move) is None:
            # Trials keep these walkers nearly independent, so shorter records will do.
            first = self._trials.take(3 * count)
            walkers = Walkers(first.x, first.logp)
        else:
            x = self._rng.choice(move.population, count, len(move.population) < count)
            walkers = Walkers(x, self._problem.log_density(x))
        for _ in range(int(2 + 1.5 * time) * self._envelope.path.cycles):
            walkers, _ = self._cycle(walkers)
        return walkers

    def _moved(self, walkers: Walkers) -> tuple[Arrival, Array]:
        """Make the local moves, and weigh the states anew; also say which diverged."""
        problem, envelope, rng = self._problem, self._envelope, self._rng
        density, move = envelope.density, envelope.move
        if move is None:
            assert isinstance(density, Conditioned)
            arrival = refresh(problem, density, envelope.path, walkers.x, rng)
            return arrival, np.zeros(len(walkers.x), bool)
        outcomes = []
        for _ in range(move.sweeps):
            walkers, outcome = sweep(problem, move, walkers, rng)
            outcomes.append(outcome)
        acceptance = np.mean([outcome.acceptance for outcome in outcomes], axis=0)
        log_h = weigh(problem, density, envelope.path, walkers.x, rng)
        return Arrival(*walkers, log_h, acceptance), np.any([o.diverged for o in outcomes], axis=0)

    def _cycle(self, walkers: Walkers) -> tuple[Walkers, Draws]:
        (x, logp, log_h, acceptance), diverged = self._moved(walkers)
        current = (
            np.where(logp > -np.inf, np.fmin(logp - log_h, np.inf), -np.inf) - self._envelope.log_c
        )
        new = self._trials.take(len(x))
        accepted, log_probability = rejection.transition(current, new.log_weight, new.log_uniform)
        walkers = Walkers(np.where(accepted[:, None], new.x, x), np.where(accepted, new.logp, logp))
        log_weight, length = np.where(accepted, new.log_weight, current), self._envelope.path.steps
        draws = statistics(walkers, log_weight, new, accepted, log_probability, length)
        return walkers, draws | {"rdim_walk_acceptance": acceptance, "rdim_diverging": diverged}


Chain = IndependenceChain | HybridChain


def new_chain(problem: Problem, envelope: Envelope, rng: Rng, least_batch: int) -> Chain:
    """Return the kind of chain that the envelope asks for."""
    return (HybridChain if envelope.is_hybrid else IndependenceChain)(
        problem, envelope, rng, least_batch
    )
