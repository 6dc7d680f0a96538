"""The fit's budgets, in one table.

Seconds here are judged from the model's graph and never from a clock, so a seed reproduces a fit.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """As many evaluations as fit in a time, within limits."""

    seconds: float
    least: float
    most: float

    def at(self, cost: float) -> int:
        """Return how many, at this many seconds each."""
        return int(max(self.least, min(self.seconds / cost, self.most)))


@dataclass(frozen=True)
class PathLimit:
    """The most steps in an annealed trial, and the largest standard deviation of its log weight."""

    steps: int
    spread: float


@dataclass(frozen=True)
class Effort:
    """What the fit may spend, and what it aims for."""

    # The user's multiplier of the search.
    search: float = 1.0

    # Sizes, in coordinates.
    small_size: int = 24  # Up to here, structure is sought only once Laplace's method fails.
    joint_size: int = 250  # Up to here, the general families are fitted to all coordinates.
    tempered_size: int = 60  # Past here, Hamiltonian moves replace tempering if they can.
    shared_size: int = 100  # The most coordinates that a structure may leave to them.
    hamiltonian_size: int = 16  # From here, a gradient repays building it.

    # Searching. The user's multiplier applies to the probes, the scans and their total.
    scanned_size: int = 40  # Up to here, ruggedness and symmetries are looked for.
    rugged_scan: Budget = Budget(0.4, 6000, 30_000)  # For one coordinate, in the first search.
    rugged_total: Budget = Budget(20.0, 250_000, 3_000_000)
    search_growth: float = 1.3
    points_per_climb: int = 1200
    points_per_wiggle: float = 2.0  # These many miss a peak of that width with probability 1/e.
    unseen_mass: float = 0.025  # Searches agree once they can have missed no more than this.
    settled_walkers: Budget = Budget(0.01, 400, 1500)
    settling_sweeps: Budget = Budget(0.3, 24, 60)
    travellers: Budget = Budget(0.03, 150, 400)
    travelling_sweeps: int = 30

    # Refining.
    rounds: int = 14
    charted_rounds: int = 9  # In a chart, after which c is raised by a factor in this range.
    charted_margin: tuple[float, float] = (1.5, 5.0)
    corrections: int = 3  # Rounds on real trials, after h(φ) was fitted to an approximation.
    uncorrected_mismatch: float = 1.6  # Under this, there is too little to correct.
    refining_seconds: float = 15.0  # For the fit's own arithmetic.
    typical_draws: int = 10_000  # Another round is weighed against a run of this length.
    draw_seconds: float = 1e-4  # What a draw costs apart from its trials.
    progress: float = 0.85  # A round counts as a gain if it cuts a draw's cost to this share.
    nearly_gaussian: float = 2.0  # The largest mismatch at which a light witness is enough.
    useless_efficiency: float = 0.03  # Below this, a first density is no place to start.

    # Local moves.
    tempering_stages: int = 60
    tempered_walkers: Budget = Budget(0.004, 600, 2000)
    light_witness: Budget = Budget(0.0003, 32, 128)
    full_witness: Budget = Budget(0.001, 64, 400)
    tempered_witness: Budget = Budget(0.001, 40, 300)
    witness_powers: tuple[float, ...] = (2.0, 0.45)
    witness_trials: Budget = Budget(0.12, 100, 40_000)
    witness_sweeps: int = 64
    exploring_steps: int = 12  # Leapfrog steps of a trajectory, outside a hybrid chain.

    # Verdicts.
    tolerated_mass: float = 3e-4  # An envelope is confirmed if no more than this is unreached.
    poor_mass: float = 0.005  # Past this mass or this time, local moves join the chain.
    poor_time: float = 3.0
    good_mismatch: float = 2.2  # A sound envelope with less ends the choice,
    good_seconds: float = 1e-3  # and so does a small one that gives a draw this soon.

    # Annealed trials.
    latent_path: PathLimit = PathLimit(63, 1.3)  # For trials that make the draws,
    evidence_path: PathLimit = PathLimit(63, 2.2)  # and for those that give only the evidence.
    light_weights: float = 2.0  # If no log W is this far above the rest, no local steps are needed.
    local_angle: float = 4.0  # The length of those steps together.
    site_pairs: Budget = Budget(0.003, 24, 256)
    pilot_points: int = 32
    latent_attempts: int = 4
    witness_paths: Budget = Budget(0.3, 192, 1200)
    factorisation_seconds: float = 0.015  # Past this for one Q, or this for a Hessian in φ,
    hessian_seconds: float = 1.5  # Hamiltonian moves are quicker.
    whole_trials: Budget = Budget(0.3, 400, 3000)

    # The hybrid chain.
    hybrid_walkers: Budget = Budget(4e-4, 32, 64)
    longest_trajectory: int = 512
    hybrid_evaluations: int = 1024  # For one draw.
    warm_up_seconds: float = 20.0
    warm_up_gradients: int = 600_000  # The least that a warm-up may spend, with a gradient
    warm_up_calls: int = 3000  # and, for each coordinate, without.
    hopeless_time: float = 25.0  # If this many draws count as one, the model is refused.
