"""Single values that hold much of a wide integer's mass, as zero does when it is inflated."""

import numpy as np

from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array

MAX_SPIKES = 32
WIDE = 8.0  # Under this prior scale, local moves visit every value.
STEP = 1.5  # Nats by which a spike stands above both of its neighbours.


def find_spikes(posterior: Posterior, seen: Walkers, widths: Array) -> list[StudentT]:
    """Return a density for each set of integers that dispersed points found on spikes together."""
    is_wide = posterior.space.is_integer & (posterior.rough_prior.scale > WIDE)
    columns = np.flatnonzero(is_wide)[:MAX_SPIKES]
    if not columns.size or posterior.is_noisy:
        return []
    x = seen.x[np.argsort(-seen.logp)[: np.isfinite(seen.logp).sum()]]
    whole = np.rint(x[:, columns])
    tallies = (np.unique(column, return_counts=True) for column in whole.T)
    commonest = np.array([values[counts.argmax()] for values, counts in tallies])
    near = np.tile(x[0], (3, len(columns), 1))
    near[:, range(len(columns)), columns] = commonest + np.array([[0], [-1], [1]])
    on, *beside = posterior.log_density(near.reshape(-1, posterior.size)).reshape(3, -1)
    is_spiked = (whole == commonest) & (on > np.max(beside, axis=0) + STEP)
    spikes = []
    for row in np.sort(np.unique(is_spiked, axis=0, return_index=True)[1])[:MAX_SPIKES]:
        if (held := columns[is_spiked[row]]).size:
            centre, scale = x[row].copy(), widths.copy()
            centre[held], scale[held] = np.rint(centre[held]), 0.3
            spikes.append(StudentT(centre, np.diag(scale), 4.0))
    return spikes
