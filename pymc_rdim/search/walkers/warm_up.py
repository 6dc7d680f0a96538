"""Tuning the local move until it can carry a chain, from independent starts as NUTS would take.

The walkers run in windows. After each, the frame is refitted, and the variance between walkers is
compared with that within them (Gelman and Rubin, 1992) to estimate the autocorrelation time.
"""

import logging
from dataclasses import dataclass, replace

import numpy as np
import scipy

from pymc_rdim.budgets import POOR_TIME, Allowance
from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.moves import LocalMove, Walkers
from pymc_rdim.exact.sites import find_sites
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.tuner import Tuner, fit_frame
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.search.probes import finite_start, local_scale
from pymc_rdim.stages import announce

_log = logging.getLogger(__name__)

WALKERS = Allowance(4e-4, 32, 64)
REACHES = 1.0, 0.3, 0.03, 1e-3, 0.0  # A start with zero density is drawn again, ever closer.
# A climb stops this many nats a coordinate below its top, which may be a funnel's neck. It is made
# only if it would gain several times that.
SHORT_OF_TOP, FAR_BELOW, CLIMB_GRADIENTS = 3.0, 30.0, 40

WINDOW, UNSETTLED_DRAWS = 16, 4  # Each walker's draws in a window, and those that are left out.
LEAST_WINDOWS, MOST_WINDOWS = 4, 40
FIRST_TRAJECTORY, LONGEST_TRAJECTORY = 8, 512  # In leapfrog steps. The limit doubles each window.
MOST_EVALUATIONS, MANY_SWEEPS = 1024, 3  # For one draw.
SLOWEST = 2.5  # The slowest of many coordinates looks about this much slower than it is.
GOOD_TIME = SLOWEST * POOR_TIME
# A move that is this slow after the least windows meets a rival that scans the coordinates, for so
# many windows. It must beat a trajectory by a factor, as that has more to gain from its frame.
STALLED_TIME, RIVAL_WINDOWS, DECISIVE = 2 * WINDOW, 2, 2.0
MOST_LONE = 100  # Coordinates that a scan would step one by one.
HOPE = 2.0  # Later windows may cut the price by one plus this, over the windows so far.
LONE_DIVERGENCES = 1  # In the last two windows. More would be enough to flag a run.
CAUTION = 0.5  # So the step size is then cut to this share.
RISE_SIGMAS = 4  # Walkers have settled once their mean log π rises by fewer standard errors.
FALLING = 0.7  # More sweeps are trusted to help if two windows cut the time to this share.
IDLE_WINDOWS = 3  # If so many do not, the warm-up ends.
# The budget is these seconds, but at least so many gradients, or so many calls for each coordinate.
SECONDS, LEAST_GRADIENTS, LEAST_CALLS = 20.0, 600_000, 3000
SWEEP_SECONDS, SECONDS_PER_COORDINATE = 2e-4, 3e-8  # What a sweep costs apart from the model.
# A straggler is lower than the first of these quantiles by so many nats and so many of their gaps.
STRAGGLER_QUANTILES, STRAGGLER_NATS, STRAGGLER_GAPS = (0.6, 0.9), 10, 8


@dataclass(frozen=True, eq=False)
class WarmUp:
    """A tuned move, walkers that have settled under it, and its autocorrelation time."""

    posterior: Posterior
    move: LocalMove
    walkers: Walkers
    time: float
    has_diverged: bool = False

    @property
    def evaluations(self) -> float:
        """How many one draw takes."""
        return self.move.sweeps * self.move.evaluations

    @property
    def price(self) -> float:
        """How many an effective draw takes."""
        return self.evaluations * self.time / SLOWEST


def dispersed(posterior: Posterior, starts: Array, rng: Rng) -> Walkers:
    """Return independent starts around the best of the given ones."""
    start, count = finite_start(posterior, starts, rng), WALKERS.at(posterior.cost)
    spread, centres = local_scale(posterior), np.tile(start, (count, 1))
    if posterior.has_integers and (draws := posterior.rough_prior.draws) is not None and len(draws):
        # An integer that constrains others may never move, so only different starts can show it.
        drawn = np.where(posterior.space.is_integer, rng.choice(draws, count), start)
        centres = np.where(np.isfinite(posterior.log_density(drawn))[:, None], drawn, centres)
    walkers = Walkers(centres.copy(), np.full(count, -np.inf))
    for reach in REACHES:
        rows = np.flatnonzero(np.isneginf(walkers.logp))
        x = centres[rows] + reach * spread * rng.uniform(-1, 1, (len(rows), posterior.size))
        x = posterior.space.rounded(posterior.wrapped(x))
        walkers.x[rows], walkers.logp[rows] = Walkers.at(posterior, x)
    if not posterior.has_gradient:
        return walkers
    # From very far below, a trajectory falls far past the mass. Each walker climbs by itself, so
    # that separate modes still show.
    _, height = _climbed(posterior, walkers.x[0], spread)
    if height < walkers.logp[0] + FAR_BELOW * posterior.size:
        return walkers
    x = np.array([_climbed(posterior, x, spread)[0] for x in walkers.x])
    return Walkers.at(posterior, posterior.space.rounded(posterior.wrapped(x)))


def _climbed(posterior: Posterior, start: Array, scale: Array) -> tuple[Array, float]:
    """Return a point that is short of the top, and its log density."""
    seen = []

    def depth(z: Array) -> tuple[float, Array]:
        (logp,), (gradient,) = posterior.value_and_gradient((x := start + scale * z)[None])
        seen.append((x, logp))
        return -logp, -scale * gradient

    options = {"maxfun": CLIMB_GRADIENTS}
    scipy.optimize.minimize(depth, 0 * start, jac=True, method="L-BFGS-B", options=options)
    floor = max(logp for _, logp in seen) - SHORT_OF_TOP * posterior.size
    return next(point for point in seen if point[1] >= floor)


class Contender:
    """A warm-up that can be broken off while it is losing to an envelope, and taken up again.

    Angles that have no centre yet are centred on the walkers.
    """

    def __init__(self, posterior: Posterior, walkers: Walkers) -> None:
        self._warming, self._windows, self._visited = _Warming(posterior, walkers), 0, walkers.x

    def warmed(self, rng: Rng, limit: float = np.inf) -> WarmUp:
        """Tune in windows until draws are nearly independent, or the budget ends.

        It stops early if an effective draw is bound to take more than ``limit`` evaluations.
        """
        announce("tuning local moves")
        while not self._is_over(limit):
            if self._windows:
                self._adapt(rng)
            self._visited = self._warming.run_window(rng)
            self._windows += 1
        return self._warming.result()

    def _is_over(self, limit: float) -> bool:
        warming, windows = self._warming, self._windows
        if not windows:
            return False
        is_done = warming.is_mixed and windows >= LEAST_WINDOWS
        is_losing = windows > 1 and warming.price > limit * (1 + HOPE / (windows - 1))
        return (
            is_done or is_losing or warming.is_spent or warming.is_stuck or windows >= MOST_WINDOWS
        )

    def _adapt(self, rng: Rng) -> None:
        warming, x = self._warming, self._visited
        warming.walkers = _without_stragglers(warming.walkers, rng)
        if self._windows == LEAST_WINDOWS and (rival := _quicker_by_scans(warming, x, rng)):
            self._warming = rival
        else:
            warming.adapt(x, is_late=self._windows >= LEAST_WINDOWS)


def _quicker_by_scans(first: "_Warming", x: Array, rng: Rng) -> "_Warming | None":
    """Return a warm-up of scans, if jumps, walls or integers hold the first one's move back."""
    if first.time < STALLED_TIME or first.posterior.is_noisy:
        return None
    sites = find_sites(first.posterior, first.walkers.x, first.move.frame, rng)
    scan = replace(first.move, step_size=0.0, duration=0.0, sweeps=1, sites=sites)
    if len(scan.lone_coordinates) > MOST_LONE:
        return None
    rival = _Warming(first.posterior, first.walkers, scan)
    for _ in range(RIVAL_WINDOWS):
        rival.reframe(x)
        x = rival.run_window(rng)
    margin = DECISIVE if first.move.duration else 1.0
    return rival if margin * rival.price < first.price else None


class _Warming:
    """The walkers and their tuner, what each window measured, and the evaluations that are left."""

    def __init__(
        self, posterior: Posterior, walkers: Walkers, move: LocalMove | None = None
    ) -> None:
        self.posterior, self.walkers = posterior, walkers
        self._moves_centre = posterior.angle_centre is None
        upright = Ellipsoid.upright(walkers.x[0], posterior.rough_prior.scale)
        self._tuner = Tuner(posterior, walkers.x, upright)
        self._tuner.move = move or self._tuner.move
        self._tuner.longest = FIRST_TRAJECTORY
        self.reframe(walkers.x)
        self._times: list[float] = []
        self._divergences: list[int] = []
        self._is_settled = False
        is_hamiltonian = self._tuner.is_hamiltonian
        each = posterior.gradient_cost if is_hamiltonian else posterior.cost
        each += SECONDS_PER_COORDINATE * posterior.size
        each += (posterior.call_cost + SWEEP_SECONDS) / len(walkers.x)
        least = LEAST_GRADIENTS if is_hamiltonian else LEAST_CALLS * posterior.size
        self._budget = max(SECONDS / each, least)

    @property
    def move(self) -> LocalMove:
        return self._tuner.move

    @property
    def time(self) -> float:
        return self._times[-1]

    @property
    def _draw_cost(self) -> float:
        """The evaluations for one draw of every walker."""
        return len(self.walkers.x) * self.move.sweeps * self.move.evaluations

    @property
    def price(self) -> float:
        return WarmUp(self.posterior, self.move, self.walkers, self.time).price

    @property
    def is_spent(self) -> bool:
        return self._budget < 2 * WINDOW * self._draw_cost

    @property
    def is_stuck(self) -> bool:
        """Whether walkers are still apart, and the last few windows have not helped."""
        if len(self._times) < LEAST_WINDOWS + IDLE_WINDOWS:
            return False
        return self.time > max(WINDOW, FALLING * self._times[-1 - IDLE_WINDOWS])

    @property
    def is_mixed(self) -> bool:
        return self._is_settled and self.time < GOOD_TIME

    def run_window(self, rng: Rng) -> Array:
        """Move and measure the walkers; return their later positions."""
        tuner, history, posterior = self._tuner, [], self.posterior.expecting(self.move.gradients)
        for draw in range(WINDOW):
            tuner.gain = 1 / (1 + draw / UNSETTLED_DRAWS) / tuner.move.sweeps**0.5
            self.walkers = tuner.run(posterior, self.walkers, tuner.move.sweeps, rng)
            if draw < UNSETTLED_DRAWS:
                tuner.divergences = 0
            self._budget -= self._draw_cost
            history.append(self.walkers)
        x, logp = (np.array(column) for column in zip(*history[UNSETTLED_DRAWS:], strict=True))
        rise = logp[-1] - logp[0]
        is_level = abs(rise.mean()) <= RISE_SIGMAS * rise.std() / np.sqrt(len(rise))
        self._is_settled = bool(self._times) and bool(is_level)
        self._divergences.append(tuner.divergences)
        self._times.append(_autocorrelation_time(x, logp))
        evaluations, diverged = self.move.sweeps * self.move.evaluations, tuner.divergences
        _log.debug(
            "warm-up: time %.1f, %d evaluations, %d diverged", self.time, evaluations, diverged
        )
        return x.reshape(-1, self.posterior.size)

    def adapt(self, x: Array, is_late: bool) -> None:
        """Refit the frame, and sweep twice as often if a longer trajectory cannot help."""
        tuner = self._tuner
        allowed, tuner.longest = tuner.longest, min(2 * tuner.longest, LONGEST_TRAJECTORY)
        self.reframe(x)
        is_grown = tuner.move.steps < allowed or allowed == LONGEST_TRAJECTORY
        if is_grown and self._times[-1] > GOOD_TIME and (is_late or not tuner.is_hamiltonian):
            tuner.move = _repeated(tuner.move, 2)

    def reframe(self, x: Array) -> None:
        """Fit the frame to the draws, and make a trajectory long enough to cross them."""
        if self._moves_centre:
            centre = np.angle(np.exp(1j * x).mean(axis=0))
            self.posterior = replace(self.posterior, angle_centre=centre)
            x = self.posterior.wrapped(x)
            self.walkers = self.walkers._replace(x=self.posterior.wrapped(self.walkers.x))
        gradients = self.posterior.value_and_gradient(x)[1] if self._tuner.is_hamiltonian else None
        frame = fit_frame(self.posterior, x, gradients)
        width = np.std(frame.whiten(x - frame.mean), axis=0).max()
        self._tuner.refit(x, frame, np.pi * max(width, 1))

    def result(self) -> WarmUp:
        move, time = self.move, self.time
        final = _repeated(move, time / POOR_TIME)
        # More sweeps help only if they have been seen to; walkers in separate modes never meet.
        is_falling = time < min(2 * WINDOW, FALLING * self._times[-3:][0])
        is_measured = self._is_settled and (time < WINDOW - UNSETTLED_DRAWS or is_falling)
        time = time * move.sweeps / final.sweeps if is_measured else np.inf
        final = _lengthened(replace(final, population=self.walkers.x))
        if has_diverged := sum(self._divergences[-2:]) > LONE_DIVERGENCES:
            final = replace(final, step_size=CAUTION * final.step_size)
        return WarmUp(self.posterior, final, self.walkers, float(time), has_diverged)


def _repeated(move: LocalMove, factor: float) -> LocalMove:
    most = MOST_EVALUATIONS / move.evaluations
    return replace(move, sweeps=int(max(move.sweeps, min(np.rint(move.sweeps * factor), most))))


def _lengthened(move: LocalMove) -> LocalMove:
    """Trade many trajectories for half as many of twice the length, which cross a tail sooner."""
    if move.sweeps < MANY_SWEEPS or move.duration < np.pi:  # A shorter one was cut for a wall.
        return move
    return replace(move, sweeps=(move.sweeps + 1) // 2, duration=2 * move.duration)


def _autocorrelation_time(x: Array, logp: Array) -> float:
    """Compare the variance between walkers with that within, by rank, in the slowest coordinate."""
    values = np.concatenate([x, logp[..., None]], axis=2)
    ranks = scipy.stats.rankdata(values.reshape(-1, values.shape[2]), axis=0).reshape(values.shape)
    between, within = ranks.mean(axis=0).var(axis=0), ranks.var(axis=0, ddof=1).mean(axis=0)
    return float(len(x) * np.max(between / (within + np.finfo("float32").eps)))


def is_straggler(logp: Array, gaps: float = STRAGGLER_GAPS) -> Array:
    """Say which walkers are caught so far below the rest that no mass can be there."""
    middle, high = np.quantile(logp.clip(min=np.finfo("float32").min), STRAGGLER_QUANTILES)
    return logp < middle - STRAGGLER_NATS - gaps * (high - middle)


def _without_stragglers(walkers: Walkers, rng: Rng) -> Walkers:
    is_low = is_straggler(walkers.logp)
    copies = rng.choice(np.flatnonzero(~is_low), len(is_low))
    return walkers.take(np.where(is_low, copies, np.arange(len(is_low))))
