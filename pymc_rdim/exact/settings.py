"""The settings of the moves that are frozen along with an envelope."""

from dataclasses import dataclass

from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.numerics import Array


@dataclass(frozen=True, eq=False)
class LocalMove:
    """A Metropolis move that does not use the envelope.

    Attributes
    ----------
    population : array
        Rough draws from the target. Their differences are the steps of differential evolution.
    frame : Ellipsoid
    stride : float
        The multiplier of those differences.
    step_size, duration : float
        Of a Hamiltonian trajectory in the frame. There is none if ``duration`` is zero.
    sweeps : int
        How many times a hybrid chain repeats the move for each draw.
    """

    population: Array
    frame: Ellipsoid
    stride: float
    step_size: float = 0.0
    duration: float = 0.0
    sweeps: int = 1

    @property
    def steps(self) -> int:
        """The leapfrog steps in the longest trajectory."""
        return -int(-self.duration // self.step_size) if self.duration else 0


@dataclass(frozen=True, eq=False)
class Path:
    """The annealing that carries a trial from h towards π. With no steps, a trial is a point.

    ``local_steps`` of the same kind, under π itself, move the state's θ between trials. They keep a
    chain from staying in a tail that is heavier than a Gaussian's. Its φ then takes a random step,
    with ``stride`` as the root of the covariance, while θ keeps its standard coordinates. A draw is
    recorded after so many ``cycles`` of these steps and a trial.
    """

    steps: int = 0
    step_size: float = 0.0
    local_steps: int = 0
    stride: Array | None = None
    cycles: int = 1


POINT = Path()
