"""Tuning the local move to carry a chain whose envelope is poor (Tierney, 1994, section 2.4)."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import scipy

from pymc_rdim.densities.conditioned import Conditioned, FixedGaussian
from pymc_rdim.densities.mixture import Density
from pymc_rdim.errors import ModelError
from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.moves import Walkers, adapted, first_move, sweep
from pymc_rdim.exact.paths import choose_path, propose, weigh
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.exact.settings import POINT, LocalMove, Path
from pymc_rdim.fit.candidate import Fit
from pymc_rdim.fit.forecast import Plan
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.reductions.symmetry.chart import Charted
from pymc_rdim.search.modes import finite_start

_log = logging.getLogger(__name__)

WINDOW = 16  # Draws of each walker between changes of the frame.
MAX_AXES = 150
FAR_BELOW = 3.0  # Nats for each coordinate.
SWEEP_SECONDS = 2e-4  # What a batch costs apart from the model.


@dataclass(frozen=True, eq=False)
class WarmUp:
    """A tuned move, walkers that have settled under it, and its autocorrelation time."""

    move: LocalMove
    walkers: Walkers
    time: float


def with_local_moves(problem: Problem, poor: Fit | None, rng: Rng) -> Fit:
    """Tune local moves to carry the chain, and keep trials for long jumps and for the evidence."""
    problem, effort = poor.problem if poor else problem, problem.effort
    if poor is not None and isinstance(poor.density, Charted) and poor.modes > 1:
        return poor  # Local moves cannot pass between labellings, so the run is flagged.
    # Trials weigh separate modes as local moves cannot, but few effective ones make a poor start.
    is_modal = poor is not None and (poor.modes > 1 or problem.space.is_integer.any())
    is_near = poor is not None and poor.plan.autocorrelation_time < effort.hopeless_time
    starts = poor.draws if poor and (is_modal or is_near) else dispersed(problem, rng)
    warmed = warm_up(problem, starts, rng)
    if warmed.time > effort.hopeless_time and poor and poor.plan.unreached_mass < effort.poor_mass:
        return poor
    refuse_unmixed(problem, warmed)
    nothing, frame = np.empty(0, int), warmed.move.frame
    normal = Conditioned(nothing, np.arange(problem.size), None, FixedGaussian(frame))
    options = [(poor.density, Path(poor.path.steps, poor.path.step_size))] if poor else []
    if not is_modal and not is_near:
        path, pilot = None, np.empty((effort.pilot_points, 0))
        if warmed.move.duration and not problem.space.is_integer.any():
            path = choose_path(problem, normal, pilot, effort.evidence_path, rng)
        options.append((normal, path or POINT))
    plans = [_cycled_plan(problem, density, path, warmed, rng) for density, path in options]
    (density, path), plan = min(zip(options, plans, strict=True), key=lambda pair: pair[1].mismatch)
    hybrid = poor or Fit(problem, density, plan, warmed.walkers)
    return replace(
        hybrid, density=density, plan=plan, draws=warmed.walkers, path=path, move=warmed.move
    )


def _cycled_plan(problem: Problem, density: Density, path: Path, warmed: WarmUp, rng: Rng) -> Plan:
    """Choose c to keep the inner loop short whatever h is, and see if h reaches the walkers."""
    x, log_h = propose(problem, density, path, rng, 200)
    log_ratios = np.fmax(problem.log_density(x) - log_h, -1e300)
    log_c = float(np.quantile(log_ratios, 0.8, method="lower"))
    log_kept = np.log(np.mean(np.exp(np.minimum(log_ratios - log_c, 0))))
    x, logp = warmed.walkers
    excess = np.fmin(logp - weigh(problem, density, path, x, rng) - log_c, 700).clip(min=0)
    overlap = np.mean(np.exp(-excess))
    log_evidence = log_c + log_kept - np.log(overlap)
    return Plan(
        log_c, log_evidence, np.exp(-log_kept), warmed.time, np.nan, np.inf, 1 / overlap, 0.0
    )


def dispersed(problem: Problem, rng: Rng) -> Walkers:
    """Return independent starts around the initial point, as NUTS would take."""
    start, count = finite_start(problem, rng), problem.effort.hybrid_walkers.at(problem.cost)
    spread = np.minimum(problem.reference.scale, 1) * ~problem.space.is_integer
    walkers = Walkers(np.tile(start, (count, 1)), np.full(count, -np.inf))
    for reach in (1.0, 0.3, 0.03, 1e-3, 0.0):
        rows = np.flatnonzero(np.isneginf(walkers.logp))
        x = start + reach * spread * rng.uniform(-1, 1, (len(rows), problem.size))
        walkers.x[rows], walkers.logp[rows] = x, problem.log_density(problem.space.rounded(x))
    if not problem.has_gradient:
        return walkers
    # From very far below, a trajectory falls far past the mass. Each walker climbs by itself, so
    # that separate modes still show.
    if _climbed(problem, walkers.x[0], spread)[1] < walkers.logp[0] + 10 * FAR_BELOW * problem.size:
        return walkers
    x, logp = zip(*(_climbed(problem, x, spread) for x in walkers.x), strict=True)
    return Walkers(np.array(x), np.array(logp))


def _climbed(problem: Problem, start: Array, scale: Array) -> tuple[Array, float]:
    """Return a point and its log density, short of the top, which may be a funnel's neck."""
    seen = []

    def depth(z: Array) -> tuple[float, Array]:
        (logp,), (gradient,) = problem.differentiated((x := start + scale * z)[None])
        seen.append((x, np.fmax(logp, -np.inf)))
        return -logp, -scale * gradient

    scipy.optimize.minimize(depth, 0 * start, jac=True, method="L-BFGS-B", options={"maxfun": 40})
    floor = max(logp for _, logp in seen) - FAR_BELOW * problem.size
    return next(point for point in seen if point[1] >= floor)


def warm_up(problem: Problem, walkers: Walkers, rng: Rng) -> WarmUp:
    """Tune in windows until draws are nearly independent, or the budget ends."""
    problem.announce("tuning local moves")
    effort, count = problem.effort, len(walkers.x)
    move = first_move(problem, walkers.x, Ellipsoid.upright(walkers.x[0], problem.reference.scale))
    move = _reframed(problem, move, walkers.x, longest=8)
    each = (problem.gradient_cost if move.duration else problem.cost) + 3e-8 * problem.size
    each += (problem.call_cost + SWEEP_SECONDS) / count
    least = effort.warm_up_gradients if move.duration else effort.warm_up_calls * problem.size
    budget = max(effort.warm_up_seconds / each, least)
    times: list[float] = []
    for window in range(40):
        history, longest = [], min(8 * 2**window, effort.longest_trajectory)
        for draw in range(WINDOW):
            for _ in range(move.sweeps):
                walkers, outcome = sweep(problem, move, walkers, rng)
                move = adapted(move, outcome, longest, gain=1 / (1 + draw / 4) / move.sweeps**0.5)
                budget -= count * _evaluations(move)
            history.append(walkers)
        x, logp = (np.array(column) for column in zip(*history[WINDOW // 4 :], strict=True))
        time, rise = _autocorrelation_time(x, logp), logp[-1] - logp[0]
        is_settled = window > 0 and abs(rise.mean()) < 4 * rise.std() / np.sqrt(count) + 1e-9
        _log.debug(
            "warm-up: time %.1f, rise %.1f, %d sweeps of %d steps of %.3g, %.1f%% diverged",
            *(
                time,
                rise.mean(),
                move.sweeps,
                move.steps,
                move.step_size,
                100 * outcome.diverged.mean(),
            ),
        )
        times.append(time)
        is_last = budget < 2 * WINDOW * count * move.sweeps * _evaluations(move)
        if (is_settled and time < 2.5 * effort.poor_time and window > 2) or is_last:
            break
        walkers = _without_stragglers(walkers, rng)
        move = _reframed(problem, move, x.reshape(-1, problem.size), 2 * longest)
        is_grown = move.steps < longest or longest == effort.longest_trajectory
        if is_grown and time > 2.5 * effort.poor_time and (window > 2 or not move.duration):
            move = _repeated(problem, move, 2)
    final = _repeated(problem, move, time / effort.poor_time)
    # More sweeps help only if they have been seen to; walkers in separate modes never meet.
    is_falling = time < min(2 * WINDOW, 0.7 * times[max(len(times) - 3, 0)])
    is_measured = is_settled and (is_falling or time < 2.5 * effort.poor_time)
    time = time * move.sweeps / final.sweeps if is_measured else np.inf
    return WarmUp(replace(final, population=walkers.x), walkers, float(time))


def refuse_unmixed(problem: Problem, warmed: WarmUp) -> None:
    """Raise if even the local moves would give next to no effective draws."""
    if warmed.time < problem.effort.hopeless_time:
        return
    remedy = (
        "Try NUTS (plain pm.sample()) with a long warm-up, or pm.sample_smc if there are many modes"
        if warmed.move.duration
        else "Use pm.sample_smc, or give this step some of the variables and other steps the rest"
    )
    raise ModelError(
        f"No envelope fits the posterior of {problem.space.owners(np.ones(problem.size, bool))}, "
        "and local moves from different starts do not come to agree. It probably has many separate "
        f"modes, or a long and narrow ridge. {remedy}."
    )


def _evaluations(move: LocalMove) -> float:
    return 1 + (1.5 + 0.75 * move.steps if move.duration else 0)


def _repeated(problem: Problem, move: LocalMove, factor: float) -> LocalMove:
    most = problem.effort.hybrid_evaluations / _evaluations(move)
    return replace(move, sweeps=int(max(move.sweeps, min(np.ceil(move.sweeps * factor), most))))


def _autocorrelation_time(x: Array, logp: Array) -> float:
    """Compare the variance between walkers with that within, by rank, in the slowest coordinate."""
    values = np.concatenate([x, logp[..., None]], axis=2)
    ranks = scipy.stats.rankdata(values.reshape(-1, values.shape[2]), axis=0).reshape(values.shape)
    between, within = ranks.mean(axis=0).var(axis=0), ranks.var(axis=0, ddof=1).mean(axis=0)
    return float(len(x) * np.max(between / (within + 1e-9)))


def _without_stragglers(walkers: Walkers, rng: Rng) -> Walkers:
    """Replace the walkers that are caught so far below the rest that no mass can be there."""
    middle, high = np.quantile(walkers.logp, [0.6, 0.9])
    is_kept = walkers.logp > middle - 10 - 8 * (high - middle)
    copies = rng.choice(np.flatnonzero(is_kept), len(is_kept))
    return walkers.take(np.where(is_kept, np.arange(len(is_kept)), copies))


def _reframed(problem: Problem, move: LocalMove, x: Array, longest: int) -> LocalMove:
    """Fit the frame to the draws, and make a trajectory long enough to cross them."""
    frame = fit_frame(problem, x, problem.differentiated(x)[1] if move.duration else None)
    if not move.duration:
        return replace(move, frame=frame, population=x)
    width = np.std(frame.whiten(x - frame.mean), axis=0).max()
    duration = min(np.pi * max(width, 1), longest * move.step_size)
    return replace(move, frame=frame, population=x, duration=float(duration))


def fit_frame(problem: Problem, x: Array, gradients: Array | None) -> Ellipsoid:
    """Fit a frame to draws, and to their gradients if there are any.

    With both, its covariance is the geometric mean of the draws' and the inverse of the gradients'
    (Seyboldt, Carlson and Carpenter, 2026), which is exact for a normal from few points.
    """
    mean, spread = x.mean(axis=0), np.maximum(x.std(axis=0), 1e-6 * problem.reference.scale)
    samples = [(x - mean) / spread]
    if gradients is not None:
        slopes = (gradients - gradients.mean(axis=0)) * spread
        ratio = np.where(slopes.any(axis=0), slopes.std(axis=0), 1.0).clip(1e-3, 1e12) ** -0.5
        spread, samples = spread * ratio, [samples[0] / ratio, slopes * ratio]
    # Axes are chosen on some walkers and measured on the others, or noise would pass for length.
    count = min(problem.size, len(x) // 12, MAX_AXES)
    leading = [np.linalg.svd(sample[::2], full_matrices=False)[2][:count] for sample in samples]
    axes = scipy.linalg.orth(np.concatenate(leading).T)
    rows = slice(None) if axes.shape[1] == problem.size else slice(1, None, 2)
    covariances = [np.atleast_2d(np.cov((sample[rows] @ axes).T)) for sample in samples]
    scatter = covariances[0] + 1e-8 * np.eye(axes.shape[1])
    if gradients is not None:
        root, inverse = (_power(covariances[1], exponent) for exponent in (0.5, -0.5))
        scatter = inverse @ _power(root @ scatter @ root, 0.5) @ inverse
    variances, turn = np.linalg.eigh(scatter)
    return Ellipsoid(mean, spread, axes @ turn, np.sqrt(variances.clip(1e-12, 1e12)))


def _power(matrix: Array, exponent: float) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * values.clip(1e-12 * values.max() + 1e-30) ** exponent) @ vectors.T
