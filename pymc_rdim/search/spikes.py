"""Single values that hold much of a wide integer's mass, as zero does when it is inflated."""

import numpy as np

from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array

MAX_SPIKES = 32  # Each is a component that every trial must evaluate.
WIDE = 8.0  # Under this prior scale, local moves visit every value.
STEP = 1.5  # Nats by which a spike stands above both of its neighbours.
SPIKE_WIDTH, SPIKE_DF = 0.3, 4.0  # Five draws in six then round to the spike's own value.


def find_spikes(posterior: Posterior, seen: Walkers, widths: Array) -> list[StudentT]:
    """Return a density for each set of integers that dispersed points found on spikes together."""
    is_wide = posterior.space.is_integer & (posterior.rough_prior.scale > WIDE)
    columns = np.flatnonzero(is_wide)[:MAX_SPIKES]
    if not columns.size or posterior.is_noisy:
        return []
    x = seen.x[np.argsort(-seen.logp)[: np.count_nonzero(np.isfinite(seen.logp))]]
    whole = np.rint(x[:, columns])
    tallies = (np.unique(column, return_counts=True) for column in whole.T)
    commonest = np.array([values[counts.argmax()] for values, counts in tallies])
    is_spiked = (whole == commonest) & _stands_out(posterior, x[0], columns, commonest)
    # The highest point with each set of integers on spikes.
    _, rows = np.unique(is_spiked, axis=0, return_index=True)
    spikes = []
    for row in np.sort(rows)[:MAX_SPIKES]:
        if (held := columns[is_spiked[row]]).size:
            centre, scale = x[row].copy(), widths.copy()
            centre[held], scale[held] = np.rint(centre[held]), SPIKE_WIDTH
            spikes.append(StudentT(centre, np.diag(scale), SPIKE_DF))
    return spikes


def _stands_out(posterior: Posterior, x: Array, columns: Array, values: Array) -> Array:
    """Say whether each column's value is a spike, with the other coordinates as in x."""
    shifts = np.array([[0], [-1], [1]])
    near = np.tile(x, (len(shifts), len(columns), 1))
    near[:, range(len(columns)), columns] = values + shifts
    on, *beside = posterior.log_density(near.reshape(-1, posterior.size)).reshape(len(shifts), -1)
    return on > np.max(beside, axis=0) + STEP
