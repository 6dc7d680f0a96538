"""Choosing the length and the step size of an annealed trial.

The spread of log W given φ falls about as the root of the steps (Neal, 2001, section 4). A path is
doubled for as long as that makes an effective draw cheaper.
"""

import logging
from typing import NamedTuple

import numpy as np

from pymc_rdim.budgets import DRAW_SECONDS
from pymc_rdim.exact.paths import Field, Paths
from pymc_rdim.exact.proposals import Path
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng

_log = logging.getLogger(__name__)

LEAST_STEPS, MOST_STEPS, LONGEST_STEP = 3, 63, 1.0
PILOT_POINTS, REPEATS = 32, 4  # Values of φ, and the trials at each whose weights are compared.
# The spread comes from this quantile of their gaps, which for a unit normal is this far.
GAP_QUANTILE, UNIT_GAP = 0.6, 0.84 * np.sqrt(2)
FAILED_GAP = 1e10  # Where a trial has zero density.
AMPLE = 3  # A spread this many times under the limit needs no longer path.
# A rejection turns a path round, so it must be rare. Its rate goes as the step's square.
WANTED_REJECTION, LEAST_REJECTION, STEP_CHANGES = 0.15, 0.01, (0.3, 1.5)


class PathAim(NamedTuple):
    """The largest standard deviation of log W that is of use, a draw's other costs, and a limit."""

    spread: float
    draw_seconds: float = DRAW_SECONDS
    most_steps: int = MOST_STEPS


def choose_path(
    posterior: Posterior, field: Field, phi: Array, aim: PathAim, rng: Rng
) -> Path | None:
    """Return the cheapest path for these typical rows of φ, or None if none meets the aim."""
    phi = phi.repeat(REPEATS, axis=0)

    def log_price(path: Path) -> float:
        # The cost of an effective draw grows about this fast with the spread, which is wider in
        # the tails of φ.
        paths = Paths(posterior, field, path)
        seconds = posterior.cost + paths.cost + 2 * paths.step_cost + aim.draw_seconds
        return np.log(seconds) + 2 * spreads[path]

    path, (x, log_h) = Path(0, LONGEST_STEP), field.complete(rng, phi)
    spreads, step_size = {path: _spread(posterior.log_density(x) - log_h)}, LONGEST_STEP
    while spreads[path] > aim.spread / AMPLE and 2 * path.steps < aim.most_steps:
        path = Path(max(LEAST_STEPS, 2 * path.steps + 1), step_size)
        x, log_h, acceptance = Paths(posterior, field, path).anneal(rng, phi)
        spreads[path] = _spread(posterior.log_density(x) - log_h)
        _log.debug("%s: spread %.3g, %.2f accepted", path, spreads[path], acceptance.mean())
        change = np.sqrt(WANTED_REJECTION / (1 + LEAST_REJECTION - acceptance.mean()))
        step_size = float(min(step_size * np.clip(change, *STEP_CHANGES), LONGEST_STEP))
        best_hope = spreads[path] * np.sqrt(path.steps / aim.most_steps)
        is_dearer = log_price(path) > min(map(log_price, spreads))
        if (is_dearer and spreads[path] < aim.spread) or best_hope > aim.spread:
            break
    usable = [path for path, spread in spreads.items() if spread < aim.spread]
    return Path(min(usable, key=log_price).steps, step_size) if usable else None


def _spread(log_ratios: Array) -> float:
    """Return a robust standard deviation among the repeats at each φ."""
    first, second = (log_ratios.reshape(-1, REPEATS)[:, i] for i in np.triu_indices(REPEATS, 1))
    gaps = np.nan_to_num(np.abs(first - second), nan=FAILED_GAP, posinf=FAILED_GAP)
    return float(np.quantile(gaps, GAP_QUANTILE) / UNIT_GAP)
