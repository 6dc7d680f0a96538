"""The test of drift: exact draws stay exact under any valid kernel.

Some of the chain's draws are moved by plain local steps. If they came from π, the change d in log
π, or in any coordinate, is as likely as its negative, so that Σd / √(Σd²) exceeds t in size with
probability under 2 exp(−t²/2) (Hoeffding, 1963). A slip anywhere in the chain would show here.
"""

import numpy as np

from pymc_rdim.check.territory import Territory
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.tuner import Tuner
from pymc_rdim.numerics import Array, Rng

FALSE_ALARM = 1e-4  # For a run, over all coordinates.
SWEEPS, COSTLY_SWEEPS, HAMILTONIAN_SWEEPS = 16, 8, 2


def drift(territory: Territory, draws: Walkers, rng: Rng) -> tuple[Walkers, Array]:
    """Move draws that the territory has not seen; return them, and mark the coordinates that drift.

    If only log π does, every coordinate is marked.
    """
    posterior = territory.posterior
    tuner = Tuner(posterior, territory.draws.x, territory.frame)
    sweeps = posterior.affordable_batches(COSTLY_SWEEPS, SWEEPS)
    moved = tuner.run(posterior, draws, HAMILTONIAN_SWEEPS if tuner.is_hamiltonian else sweeps, rng)
    changes = np.column_stack(moved) - np.column_stack(draws)
    # A draw that the chain repeated counts once, with all of its changes.
    _, repeats = np.unique(draws.logp, return_inverse=True)
    sums = np.zeros((repeats.max() + 1, changes.shape[1]))
    np.add.at(sums, repeats, changes)
    limit = np.sqrt(2 * np.log(2 * changes.shape[1] / FALSE_ALARM))
    drifts = np.abs(sums.sum(axis=0)) > limit * np.linalg.norm(sums, axis=0)
    return moved, drifts[:-1] if drifts[:-1].any() else np.full(posterior.size, drifts[-1])
