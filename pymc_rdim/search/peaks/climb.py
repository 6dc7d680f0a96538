"""Quasi-Newton ascent from many starts in lockstep, on batched differences.

Each climber carries a *frame* F, with F Fᵀ = (−∇² log π)⁻¹. Its *slope* is g = Fᵀ ∇ log π, so
Newton's step is F g, and promises |g|² / 2 nats. Now and then the Hessian is measured afresh. In
between, F has the BFGS update in product form (Brodlie, Gourlay and Greenstadt, 1973): after a step
s in the frame, over which the slope fell by y,

    F ← F (I + s qᵀ),   q = s / √(sᵀs · sᵀy) − y / sᵀy.

Differences are taken a fraction of a standard deviation along the frame, so neither scale nor
correlation nor a solver's rounding noise upsets them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array
from pymc_rdim.search.peaks.stencil import Rises, stencil

# Differences.
SPACING = 0.2  # In standard deviations: a wider one sees skew, and a narrower one noise.
GRADIENT_NARROWING, ONE_SIDED_NARROWING = 10, 20  # These kinds err in proportion to the spacing.
ROUNDING_MARGIN, ROUGHNESS_MARGIN = 1e3, 30  # A second difference is to exceed noise by so much.
CHEAP_HESSIAN, DEAR_HESSIAN = 3e-4, 2e-3  # Seconds: measured at every step; taken from gradients.
LARGEST = 1e150  # Its square does not overflow.

# Frames. Curvatures are in the old frame, so all are one if that was right.
MAX_GROWTH, MAX_CURVATURE = 30.0, 1e6  # Limits on what one Hessian may do to a frame.
WALL_CURVATURE = 4  # Halves the frame beside a wall.
SETTLED = 0.4, 2.5  # Curvatures that confirm a frame.
CREDIBLE = 1e-6, 1e8  # Curvatures along a step that BFGS may use; others would ruin the frame.
# In prior scales. Outside them, a frame has found a spike or a flat direction.
WIDTHS = 1e-14, 1e12

# Stopping.
BASE_STEPS = 120  # BFGS learns one direction a step, so each coordinate adds two more.
CONVERGED = 0.02  # Nats that a Newton step may still promise.
STILL = CONVERGED / 100  # A promise that is not worth a line search.
MAX_STALLS = 4  # Hessians in a row that lead to no gain.
# A climber is given up if it cannot reach enough mass in so many steps at its recent pace, and so
# many times its promise. More hope costs evaluations; less loses peaks at the ends of ridges.
HOPED_STEPS, HOPED_PROMISES = 30, 5
PACE_MEMORY, GRACE_STEPS = 0.4, 6  # The pace is the best recent gain, and says little at first.

# The line search, in multiples of Newton's step. Further than FAR standard deviations from its
# summit, the quadratic is seldom right, so more lengths are tried at once.
FAR = 2
NEARBY, SHORTER, LONGER = [0.4, 2.5], [0.25, 0.1, 0.02, 2e-3, 1e-4], [6.0, 15.0, 40.0]
CHEAP_LINE = 5e-5  # Seconds of points below which a second call costs more than trying them all.
FIRST_RADIUS, RADIUS_GROWTH = 2.0, 2.5  # Of the trust region, in prior scales.
NEAR_EDGE, ON_EDGE = 2.6, 1.001  # It grows once it bars the next length; rounding bars none.


@dataclass
class Climbers:
    """Where climbs ended, with their frames.

    Attributes
    ----------
    regular : array of bool
        Those at a quadratic maximum.
    merged : array of bool
        Those dropped on the way, as bound for a known peak or for a negligible one.
    """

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
    steps = steps or BASE_STEPS + 2 * posterior.size
    return _Ascent(posterior, x, logp, frame).run(is_known, least_log_mass, steps)


class _Ascent:
    """The state of every climber. Methods work on some ``rows``; ``fresh`` ones get a Hessian."""

    def __init__(self, posterior: Posterior, x: Array, logp: Array, frame: Array) -> None:
        count, size = x.shape
        self.posterior, self.x, self.logp = posterior, x.copy(), logp.copy()
        self.frame = np.array(np.broadcast_to(frame, (count, size, size)))
        hessian_seconds = size**2 * posterior.cost
        self.uses_gradients = hessian_seconds > DEAR_HESSIAN and posterior.has_gradient
        # Steps between Hessians. Roughness would spoil the short differences that BFGS relies on.
        self.period = 1 if hessian_seconds < CHEAP_HESSIAN or posterior.roughness else size // 2 + 1
        self.age = np.full(count, self.period)
        # The last step and the slope before it, in the frame, for the BFGS update.
        self.step, self.old_slope = np.zeros_like(x), np.zeros_like(x)
        self.radius = np.full(count, FIRST_RADIUS)
        self.stalls, self.pace = np.zeros(count, int), np.zeros(count)
        self.regular = np.zeros(count, bool)

    def run(
        self, is_known: Callable[[Array, Array], Array] | None, least_log_mass: float, steps: int
    ) -> Climbers:
        count, size = self.x.shape
        active, merged = np.ones(count, bool), np.zeros(count, bool)
        if is_known is not None:
            # These start from the curvature of a known mode.
            self.age[:] = 1
        for iteration in range(steps):
            if is_known is not None:
                merged |= active & is_known(self.x, self.logp)
                active &= ~merged
            rows = np.flatnonzero(active)
            if not rows.size:
                break
            promise, is_measured = self._advance(rows)
            is_stuck = (self.stalls[rows] >= MAX_STALLS) | self._is_lost(rows)
            active[rows] = ~self.regular[rows] & ~is_stuck
            if iteration >= GRACE_STEPS:
                is_hopeless = self._hoped_log_mass(rows, promise) < least_log_mass
                merged[rows] = active[rows] & is_measured & is_hopeless
                active &= ~merged
            if is_known is None and self.regular.any():
                # Once one has arrived, those far below it can finish against its curvature.
                active &= self.logp > self.logp[self.regular].max() - size
        return Climbers(self.x, self.logp, self.frame, self.regular, merged)

    def _advance(self, rows: Array) -> tuple[Array, Array]:
        """Take one step; return what it promised, and whose frames were measured in full."""
        fresh = self.age[rows] >= self.period
        slope, curvatures = self._update_frames(rows, fresh)
        promise = 0.5 * (slope**2).sum(axis=1)
        is_settled = ((curvatures > SETTLED[0]) & (curvatures < SETTLED[1])).all(axis=1)
        self.regular[rows] = fresh & is_settled & (promise < CONVERGED)

        moving, gain = promise > STILL, np.zeros(len(rows))
        self.step[rows], self.old_slope[rows] = 0, slope
        gain[moving] = self._line_search(rows[moving], slope[moving])
        self.pace[rows] = np.maximum(PACE_MEMORY * self.pace[rows], gain)

        # A slow step calls for a new Hessian, and is a stall if it had one already.
        is_slow = gain < CONVERGED
        is_growing = (np.abs(curvatures) < 2 * MAX_GROWTH**-2).any(axis=1)
        is_measured = fresh & ~is_growing
        self.age[rows] = np.where(is_slow, self.period, np.where(fresh, 1, self.age[rows] + 1))
        self.stalls[rows[is_slow & is_measured]] += 1
        self.stalls[rows[~is_slow]] = 0
        return promise, is_measured

    def _is_lost(self, rows: Array) -> Array:
        widths = np.abs(self.frame[rows]).max(axis=2) / self.posterior.rough_prior.scale
        return (widths.min(axis=1) < WIDTHS[0]) | ~(widths.max(axis=1) < WIDTHS[1])

    def _hoped_log_mass(self, rows: Array, promise: Array) -> Array:
        """Return Laplace's estimate for a generous guess at the summit, with log √(2π) as one."""
        summit = self.logp[rows] + HOPED_STEPS * self.pace[rows] + HOPED_PROMISES * promise
        return summit + self.posterior.size + np.linalg.slogdet(self.frame[rows])[1]

    def _update_frames(self, rows: Array, fresh: Array) -> tuple[Array, Array]:
        """Update the frames; return the slope in the new frame and the curvatures in the old."""
        size = self.posterior.size
        differences = self._from_gradients if self.uses_gradients else self._from_values
        slope, hessian = differences(rows, fresh, self._spacing(rows))
        change = _bfgs_change(self.step[rows], self.old_slope[rows] - slope)
        curvatures = np.ones((len(rows), size))
        if fresh.any():
            curvatures[fresh], axes = np.linalg.eigh(-hessian)
            # With absolute values, Newton's step leads away from a saddle.
            stretch = np.abs(curvatures[fresh]).clip(MAX_GROWTH**-2, MAX_CURVATURE) ** -0.5
            change[fresh] = axes * stretch[:, None]
        self.frame[rows] = self.frame[rows] @ change
        return np.einsum("sij,si->sj", change, slope), curvatures

    def _spacing(self, rows: Array) -> Array:
        """Return a spacing whose square, the size of a second difference, is well above noise."""
        least_square = ROUNDING_MARGIN * self.posterior.space.resolution * np.abs(self.logp[rows])
        least_square += ROUGHNESS_MARGIN * self.posterior.roughness
        return np.maximum(SPACING, np.sqrt(least_square))

    def _from_gradients(self, rows: Array, fresh: Array, spacing: Array) -> tuple[Array, Array]:
        """Return every slope and the fresh rows' Hessians, by differences of the gradient."""
        x, frame, size = self.x[rows], self.frame[rows], self.posterior.size
        spacing = spacing[fresh, None, None] / GRADIENT_NARROWING
        shifted = x[fresh, None] + spacing * frame[fresh].swapaxes(1, 2)
        logp, gradients = self.posterior.value_and_gradient(
            np.concatenate([x, shifted.reshape(-1, size)])
        )
        if not np.isfinite(logp).all():
            return self._from_values(rows, fresh, np.full(len(rows), SPACING))
        slope = np.einsum("sij,si->sj", frame, gradients[: len(x)])
        nearby = gradients[len(x) :].reshape(-1, size, size) @ frame[fresh]
        hessian = (nearby - slope[fresh, None]) / spacing
        return slope, (hessian + hessian.swapaxes(1, 2)) / 2

    def _from_values(self, rows: Array, fresh: Array, spacing: Array) -> tuple[Array, Array]:
        """Return every slope and the fresh rows' Hessians, by differences of log π."""
        # Between Hessians, a short one-sided difference is accurate enough and half the price.
        spacing = np.where(fresh, spacing, spacing / ONE_SIDED_NARROWING)[:, None]
        forward, rises = self._rises(rows, fresh, spacing)
        # The frame predicts a curvature of one, which would bias a one-sided difference.
        slope = np.where(np.isfinite(forward), forward + spacing**2 / 2, 0.0)
        # Beside a wall, move only away from it, and look closer next time.
        is_blocked = ~np.isfinite(rises.diagonal)
        away = np.maximum(rises.forward, 0) - np.maximum(rises.backward, 0)
        slope[fresh] = np.where(is_blocked, away, rises.gradient)
        hessian, each = rises.hessian, range(self.posterior.size)
        hessian[~np.isfinite(hessian)] = 0
        wall = -WALL_CURVATURE * spacing[fresh] ** 2
        hessian[:, each, each] = np.where(is_blocked, wall, rises.diagonal)
        slope, hessian = np.nan_to_num(slope / spacing), hessian / spacing[fresh, None] ** 2
        return slope.clip(-LARGEST, LARGEST), hessian.clip(-LARGEST, LARGEST)

    def _rises(self, rows: Array, fresh: Array, spacing: Array) -> tuple[Array, Rises]:
        """Evaluate, in one call, every row's forward steps and the fresh rows' whole stencils."""
        x, logp, size = self.x[rows, None], self.logp[rows, None], self.posterior.size
        steps = spacing[:, None] * self.frame[rows].swapaxes(1, 2)
        other_offsets = stencil(steps[fresh])[:, size:]
        points = [(x + steps).reshape(-1, size), (x[fresh] + other_offsets).reshape(-1, size)]
        values = self.posterior.log_density(np.concatenate(points))
        forward = values[: len(rows) * size].reshape(-1, size) - logp
        others = values[forward.size :].reshape(other_offsets.shape[:2]) - logp[fresh]
        return forward, Rises.split(np.hstack([forward[fresh], others]), size)

    def _line_search(self, rows: Array, slope: Array) -> Array:
        """Move along the Newton direction, within the trust region; return the gain."""
        direction = np.einsum("sij,sj->si", self.frame[rows], slope)
        prior_scales = (np.abs(direction) / self.posterior.rough_prior.scale).max(axis=1)
        limit = self.radius[rows] / prior_scales
        unit = np.minimum(1.0, limit)
        best, length = self.logp[rows].copy(), np.zeros(len(rows))

        def scaled(factors: list[float], who: Array) -> Array:
            """Return step lengths with shape (climber, attempt); zero means none."""
            lengths = np.outer(unit, factors)
            return np.where(who[:, None] & (lengths <= limit[:, None] * ON_EDGE), lengths, 0.0)

        def attempt(*groups: Array) -> None:
            lengths = np.hstack(groups)
            tried = lengths > 0
            if tried.any():
                values = np.full(lengths.shape, -np.inf)
                points = self.x[rows, None] + lengths[:, :, None] * direction[:, None]
                values[tried] = self.posterior.log_density(points[tried])
                better, choice = values.max(axis=1) > best, values.argmax(axis=1)
                length[better] = lengths[better, choice[better]]
                best[better] = values[better, choice[better]]

        everyone, is_far = np.ones(len(rows), bool), (slope**2).sum(axis=1) > FAR**2
        first = scaled([1.0], everyone), scaled(NEARBY, is_far)
        if len(rows) * self.posterior.cost < CHEAP_LINE:
            attempt(*first, scaled(SHORTER, everyone), scaled(LONGER, is_far))
        else:
            attempt(*first)
            has_failed = (length == 0) & ~self.regular[rows]
            attempt(scaled(SHORTER, has_failed), scaled(LONGER, length > 2 * unit))
        gain = best - self.logp[rows]
        self.x[rows] += length[:, None] * direction
        self.logp[rows], self.step[rows] = best, length[:, None] * slope
        self.radius[rows[length * NEAR_EDGE > limit]] *= RADIUS_GROWTH
        return gain


def _bfgs_change(step: Array, fall: Array) -> Array:
    """Return I + s qᵀ for each row's step and fall in slope, or I if they are not credible."""
    change = np.tile(np.eye(step.shape[1]), (len(step), 1, 1))
    bend, square = (step * fall).sum(axis=1), (step**2).sum(axis=1)
    rows = (bend > CREDIBLE[0] * square) & (bend < CREDIBLE[1] * square)
    q = step[rows] / np.sqrt(square[rows] * bend[rows])[:, None] - fall[rows] / bend[rows, None]
    change[rows] += step[rows, :, None] * q[:, None]
    return change
