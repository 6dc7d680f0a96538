"""Hamiltonian dynamics on rows of positions z and velocities v, with a standard normal v."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from pymc_rdim.exact.kernels import involutive
from pymc_rdim.numerics import Array, Rng

Force = Callable[[Array], Array]
Residual = Callable[[Array], tuple[Array, Array]]

FRICTION = 0.15  # The rate at which a path forgets its velocity.
SHORTEST_STEP = 0.6  # Step sizes vary down to this share, so that no path is periodic.
EVEN_SHARE = 0.3  # Of the schedule, this much rises evenly.


def kinetic_energy(v: Array) -> Array:
    """Return |v|² / 2 for each row."""
    return 0.5 * np.einsum("ij,ij->i", v, v)


def leapfrog(force: Force, z: Array, v: Array, step_size: Array, steps: int) -> tuple[Array, Array]:
    """Integrate, then reverse the velocity: an involution that preserves volume (Neal, 2011)."""
    z = z + step_size / 2 * v
    for step in range(steps):
        v = v + step_size * force(z)
        z = z + (step_size if step < steps - 1 else step_size / 2) * v
    return z, -v


class Annealed(NamedTuple):
    """The ends of annealed paths, r there, the log weights, and the share of steps accepted."""

    z: Array
    residual: Array
    log_weight: Array
    acceptance: Array


def anneal(residual: Residual, z: Array, steps: int, step_size: float, rng: Rng) -> Annealed:
    """Carry standard normal z towards N(z) exp(r(z)): annealed importance sampling (Neal, 2001)."""
    powers = _schedule(steps)
    z, path, acceptance = travel(residual, z, powers[1:-1], step_size, rng)
    return Annealed(z, path[-1], np.diff(powers) @ path, acceptance)


def anneal_back(residual: Residual, z: Array, steps: int, step_size: float, rng: Rng) -> Annealed:
    """Draw paths that end at z, by running them backwards."""
    powers = _schedule(steps)
    _, path, acceptance = travel(residual, z, powers[-2:0:-1], step_size, rng)
    return Annealed(z, path[0], np.diff(powers) @ path[::-1], acceptance)


def _schedule(steps: int) -> Array:
    """Return the powers. They linger at the ends, where walls close in and heavy tails open."""
    share = np.linspace(0, 1, steps + 2)
    return EVEN_SHARE * share + (1 - EVEN_SHARE) * np.sin(np.pi / 2 * share) ** 2


def travel(
    residual: Residual, z: Array, powers: Iterable[float], step_size: float, rng: Rng
) -> tuple[Array, Array, Array]:
    """Take one Metropolis step under N(z) exp(β r(z)) for each power β.

    The velocity persists from step to step (Horowitz, 1991). The normal part is integrated exactly,
    as a rotation, so a constant r rejects nothing.

    Parameters
    ----------
    residual : callable
        Gives r = log π − log h and its gradient, for rows of z.

    Returns
    -------
    z : array
    path : array of shape (step + 1, row)
        r at the start and after each step.
    acceptance : array
    """
    angle = step_size * rng.uniform(SHORTEST_STEP, 1, (len(z), 1))
    cos, sin, kept = np.cos(angle), np.sin(angle), np.exp(-FRICTION * angle)
    v, (r, slope) = rng.standard_normal(z.shape), residual(z)
    path, accepts = [r], []
    for power in powers:
        kick = power * np.tan(angle / 2)
        pushed = v + kick * slope
        new_z = cos * z + sin * pushed
        new_r, new_slope = residual(new_z)
        turned = cos * pushed - sin * z
        new_v = turned + kick * new_slope
        work = (
            kinetic_energy(pushed)
            - kinetic_energy(v)
            + kinetic_energy(new_v)
            - kinetic_energy(turned)
        )
        accepted, _ = involutive.transition(
            power * r, power * new_r, -work, -rng.standard_exponential(len(z))
        )
        stays = ~accepted
        new_z[stays], new_v[stays], new_slope[stays] = z[stays], -v[stays], slope[stays]
        z, r, slope = new_z, np.where(accepted, new_r, r), new_slope
        v = kept * new_v + np.sqrt(1 - kept**2) * rng.standard_normal(z.shape)
        path.append(r)
        accepts.append(accepted)
    return z, np.array(path), np.mean(accepts, axis=0)
