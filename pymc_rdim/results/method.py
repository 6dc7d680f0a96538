"""A sentence that says what made a run's draws."""

import numpy as np

from pymc_rdim.results import statistics
from pymc_rdim.results.problems import is_carried, is_hybrid, is_whole
from pymc_rdim.results.statistics import Statistics


def method_of(steps: list[Statistics], moves: list[Statistics]) -> str:
    """Describe each rejection step, and then the involutive ones."""
    phrases = [*map(_of_rejection, steps), *map(_of_involution, moves)]
    return f"The draws are from {'; and from '.join(dict.fromkeys(phrases))}."


def _of_involution(stats: Statistics) -> str:
    return "an adaptive random walk" if "involutive_scaling" in stats else "your involutive move"


def _of_rejection(stats: Statistics) -> str:
    kind = list(statistics.ENVELOPES.values())[int(stats["rdim_envelope"].max())]
    trials = "annealed trials" if stats["rdim_path_length"].any() else "trials"
    if not is_whole(stats):
        return f"{trials} under {kind}, for some of the variables given the rest"
    if is_carried(stats):
        moves = "Hamiltonian" if np.any(stats["rdim_leapfrog_steps"]) else "Metropolis"
        return f"{moves} moves, as no envelope fitted well enough to be quicker"
    helped = ", with local moves between them" if is_hybrid(stats) else ""
    return f"independent {trials} under {kind}{helped}"
