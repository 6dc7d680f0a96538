"""Quasi-Newton ascent from many starts in lockstep, on batched differences.

Each climber carries a *frame*: a square root of the inverse of minus its Hessian. Differences are
taken a fraction of a standard deviation along the frame, so neither scale nor correlation nor a
solver's rounding noise upsets them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array

STENCIL = 0.2  # Standard deviations between the points of a difference.
MAX_GROWTH = 30.0  # The most that one Hessian may stretch a frame.
CONVERGED = 0.02  # Nats that a Newton step may still promise.
MAX_WIDTH = 1e12  # A frame this many times the prior's scale has found a flat direction.


@dataclass
class Climbers:
    """Positions, log densities and frames; ``regular`` marks those at a quadratic maximum."""

    x: Array
    logp: Array
    frame: Array
    regular: Array
    merged: Array


def climb(
    posterior: Posterior,
    x: Array,
    logp: Array,
    frame: Array,
    is_known: Callable[[Array, Array], Array] | None = None,
    least_log_mass: float = -np.inf,
    steps: int | None = None,
) -> Climbers:
    """Ascend from each row of ``x``.

    A climber is dropped, as ``merged``, where ``is_known`` says so, or once it is only creeping
    towards a mode with far less than ``least_log_mass``.
    """
    steps = steps or 120 + 2 * posterior.size
    return _Ascent(posterior, x, logp, frame).run(is_known, least_log_mass, steps)


class _Ascent:
    def __init__(self, posterior: Posterior, x: Array, logp: Array, frame: Array) -> None:
        count, size = x.shape
        self.posterior, self.x, self.logp = posterior, x.copy(), logp.copy()
        self.frame = np.array(np.broadcast_to(frame, (count, size, size)))
        self.exact = size**2 * posterior.cost > 2e-3 and posterior.has_gradient
        cheap = size**2 * posterior.cost < 3e-4
        self.period = 1 if cheap or posterior.roughness else size // 2 + 1
        # The last step and the gradient before it, in the frame, for the BFGS update.
        self.step, self.old_slope = np.zeros_like(x), np.zeros_like(x)
        self.age = np.full(count, self.period)
        self.radius = np.full(count, 2.0)

    def run(
        self, is_known: Callable[[Array, Array], Array] | None, least_log_mass: float, steps: int
    ) -> Climbers:
        count, size = self.x.shape
        regular, merged = np.zeros(count, bool), np.zeros(count, bool)
        active, stalls = np.ones(count, bool), np.zeros(count, int)
        if is_known is not None:
            # These start from the curvature of a known mode.
            self.age[:] = 1
        pace = np.zeros(count)
        for iteration in range(steps):
            if is_known is not None:
                merged |= active & is_known(self.x, self.logp)
                active &= ~merged
            rows = np.flatnonzero(active)
            if not rows.size:
                break
            fresh = self.age[rows] >= self.period
            slope, curvatures = self._measure(rows, fresh)
            settled = ((curvatures > 0.4) & (curvatures < 2.5)).all(axis=1)
            promise = 0.5 * (slope**2).sum(axis=1)
            regular[rows] = fresh & settled & (promise < CONVERGED)
            moving = promise > CONVERGED / 100
            gain = np.zeros(len(rows))
            self.step[rows] = 0
            gain[moving] = self._line_search(rows[moving], slope[moving], regular[rows][moving])
            self.old_slope[rows] = slope
            slow = gain < CONVERGED
            self.age[rows] = np.where(slow, self.period, np.where(fresh, 1, self.age[rows] + 1))
            growing = (np.abs(curvatures) < 2 * MAX_GROWTH**-2).any(axis=1)
            stalls[rows] = np.where(slow, stalls[rows] + (fresh & ~growing), 0)
            width = np.abs(self.frame[rows]).max(axis=2) / self.posterior.rough_prior.scale
            lost = ~(width.max(axis=1) < MAX_WIDTH) | (width.min(axis=1) < 1e-14)
            active[rows] = ~regular[rows] & (stalls[rows] < 4) & ~lost
            pace[rows] = np.maximum(0.4 * pace[rows], gain)
            if iteration >= 6:
                hope = self.logp[rows] + 30 * pace[rows] + 5 * promise + size
                hope += np.linalg.slogdet(self.frame[rows])[1]
                merged[rows] = active[rows] & fresh & ~growing & (hope < least_log_mass)
                active &= ~merged
            if is_known is None and regular.any():
                # Once one has arrived, those far below it can finish against its curvature.
                active &= self.logp > self.logp[regular].max() - size
        return Climbers(self.x, self.logp, self.frame, regular, merged)

    def _measure(self, rows: Array, fresh: Array) -> tuple[Array, Array]:
        """Update the frames; return the slope in the new frame and the curvatures in the old."""
        size = self.x.shape[1]
        noise = 1e3 * self.posterior.space.resolution * np.abs(self.logp[rows])
        noise += 30 * self.posterior.roughness
        spacing = np.maximum(STENCIL, np.sqrt(noise))
        differences = self._from_gradients if self.exact else self._from_values
        slope, hessian = differences(rows, fresh, spacing)
        change = np.array(np.broadcast_to(np.eye(size), (len(rows), size, size)))
        curvatures = np.ones((len(rows), size))
        if fresh.any():
            curvatures[fresh], axes = np.linalg.eigh(-hessian)
            stretch = np.abs(curvatures[fresh]).clip(MAX_GROWTH**-2, 1e6) ** -0.5
            change[fresh] = axes * stretch[:, None]
        step, turn = self.step[rows], self.old_slope[rows] - slope
        bend, length = (step * turn).sum(axis=1), (step**2).sum(axis=1)
        update = ~fresh & (bend > 1e-6 * length) & (bend < 1e8 * length)
        step, turn, bend, length = step[update], turn[update], bend[update], length[update]
        partner = step / np.sqrt(length * bend)[:, None] - turn / bend[:, None]
        change[update] += step[:, :, None] * partner[:, None]
        self.frame[rows] = self.frame[rows] @ change
        return np.einsum("sij,si->sj", change, slope), curvatures

    def _from_gradients(self, rows: Array, fresh: Array, spacing: Array) -> tuple[Array, Array]:
        x, frame, size = self.x[rows], self.frame[rows], self.x.shape[1]
        spacing = spacing[fresh, None, None] / 10
        shifted = x[fresh, None] + spacing * frame[fresh].swapaxes(1, 2)
        logp, gradients = self.posterior.value_and_gradient(
            np.concatenate([x, shifted.reshape(-1, size)])
        )
        if not np.isfinite(logp).all():
            return self._from_values(rows, fresh, np.full(len(rows), STENCIL))
        slope = np.einsum("sij,si->sj", frame, gradients[: len(x)])
        nearby = gradients[len(x) :].reshape(-1, size, size) @ frame[fresh]
        hessian = (nearby - slope[fresh, None]) / spacing
        return slope, (hessian + hessian.swapaxes(1, 2)) / 2

    def _from_values(self, rows: Array, fresh: Array, spacing: Array) -> tuple[Array, Array]:
        x, logp, size = self.x[rows, None], self.logp[rows, None], self.x.shape[1]
        # Between Hessians, a short one-sided difference is accurate enough and half the price.
        spacing = np.where(fresh, spacing, spacing / 20)[:, None]
        axes = spacing[:, None] * self.frame[rows].swapaxes(1, 2)
        left, right = np.triu_indices(size, 1)
        extra = np.concatenate([-axes[fresh], axes[fresh][:, left] + axes[fresh][:, right]], axis=1)
        points = [(x + axes).reshape(-1, size), (x[fresh] + extra).reshape(-1, size)]
        values = self.posterior.log_density(np.concatenate(points))
        up = values[: axes.shape[0] * size].reshape(-1, size) - logp
        rest = values[up.size :].reshape(extra.shape[:2]) - logp[fresh]
        down, corners = rest[:, :size], rest[:, size:]
        slope = np.where(np.isfinite(up), up + spacing**2 / 2, 0.0)
        up = up[fresh]
        blocked = ~np.isfinite(up + down)
        # Beside a wall, move only away from it, and look closer next time.
        away = np.maximum(up, 0) - np.maximum(down, 0)
        slope[fresh] = np.where(blocked, away, (up - down) / 2)
        hessian = np.zeros((len(up), size, size))
        hessian[:, left, right] = corners - up[:, left] - up[:, right]
        hessian += hessian.swapaxes(1, 2)
        hessian[~np.isfinite(hessian)] = 0
        hessian[:, range(size), range(size)] = np.where(
            blocked, -4 * spacing[fresh] ** 2, up + down
        )
        hessian /= spacing[fresh, None] ** 2
        return np.nan_to_num(slope / spacing).clip(-1e150, 1e150), hessian.clip(-1e150, 1e150)

    def _line_search(self, rows: Array, slope: Array, finishing: Array) -> Array:
        """Move along the Newton direction; return the gain."""
        direction = np.einsum("sij,sj->si", self.frame[rows], slope)
        reach = (np.abs(direction) / self.posterior.rough_prior.scale).max(axis=1)
        limit = self.radius[rows] / reach
        unit = np.minimum(1.0, limit)
        best, length = self.logp[rows].copy(), np.zeros(len(rows))

        def attempt(lengths: Array) -> None:
            """Try step lengths with shape (climber, attempt); zero means none."""
            tried = lengths > 0
            if tried.any():
                values = np.full(lengths.shape, -np.inf)
                points = self.x[rows, None] + lengths[:, :, None] * direction[:, None]
                values[tried] = self.posterior.log_density(points[tried])
                better, choice = values.max(axis=1) > best, values.argmax(axis=1)
                length[better] = lengths[better, choice[better]]
                best[better] = values[better, choice[better]]

        def scaled(factors: list[float], where: Array) -> Array:
            lengths = np.outer(unit * where, factors)
            return lengths * (lengths <= limit[:, None] * 1.001)

        everyone, far = np.ones(len(rows), bool), (slope**2).sum(axis=1) > 4
        first = np.hstack([scaled([1.0], everyone), scaled([0.4, 2.5], far)])
        shorter, longer = [0.25, 0.1, 0.02, 2e-3, 1e-4], [6.0, 15.0, 40.0]
        if len(rows) * self.posterior.cost < 5e-5:
            # The call costs more than its points.
            attempt(np.hstack([first, scaled(shorter, everyone), scaled(longer, far)]))
        else:
            attempt(first)
            failed = (length == 0) & ~finishing
            attempt(np.hstack([scaled(shorter, failed), scaled(longer, length > 2 * unit)]))
        gain = best - self.logp[rows]
        self.x[rows] += length[:, None] * direction
        self.logp[rows], self.step[rows] = best, length[:, None] * slope
        self.radius[rows] *= np.where(length * 2.6 > limit, 2.5, 1.0)
        return gain
