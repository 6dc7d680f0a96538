"""The few limits and verdicts that the whole fit shares. An algorithm's own are in its file.

Seconds here are judged from the model's graph and never from a clock, so a seed reproduces a fit.
"""

from typing import NamedTuple

# Sizes, in coordinates.
SMALL_SIZE = 24  # Up to here, a reduction is sought only once Laplace's method fails.
SCANNED_SIZE = 40  # Up to here, ruggedness and symmetries are looked for.
TEMPERED_SIZE = 60  # Past here, Hamiltonian moves replace tempering if they can.
MOST_HYPERPARAMETERS = 100  # What a reduction may leave to the general families.
JOINT_SIZE = 250  # Up to here, those families are fitted to all coordinates at once.

# Verdicts on the share of π that an envelope does not reach, and on the autocorrelation time.
TOLERATED_MASS = 3e-4  # About one draw of a default run: an envelope with less is confirmed.
POOR_MASS = 0.005  # Past this mass, or the time below, local moves join the chain.
POOR_TIME = 3.0
HOPELESS_TIME = 25.0  # If this many draws count as one, the model is refused.

DEFAULT_DRAWS = 4000
DRAW_SECONDS = 1e-4  # What recording a draw costs, apart from its trials.
COSTLY_SECONDS = 1e-4  # Past this for a point, evaluations outweigh the fit's own arithmetic.


class Allowance(NamedTuple):
    """As many evaluations as fit in a time, within limits."""

    seconds: float
    least: float
    most: float

    def at(self, cost: float) -> int:
        """Return how many, at this many seconds each."""
        affordable = self.most if cost * self.most <= self.seconds else self.seconds / cost
        return int(max(self.least, affordable))
