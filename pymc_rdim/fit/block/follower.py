"""Measuring a block's conditional density while tuning, and refitting its envelope to that.

At some values of the other variables, the envelope is moved and stretched until its mean and
variance match their importance-sampling estimates. Those locations and scales are regressed on the
others, and one base density is fitted to all the trials, each standardised by its own map.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymc_rdim.budgets import JOINT_SIZE, POOR_TIME
from pymc_rdim.densities.defensive import DefensiveMixture
from pymc_rdim.densities.family import WeightedSample
from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.densities.pool import HELD_OUT_EVERY, Pool
from pymc_rdim.densities.stacking import stack
from pymc_rdim.densities.student.fit import fit_student, robust_scale, student_mixture
from pymc_rdim.densities.triangular.fit import by_influence
from pymc_rdim.errors import ModelError
from pymc_rdim.exact.block import BlockEnvelope, Warp
from pymc_rdim.exact.proposals import Density
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.fit.block.regression import MovingEnvelope
from pymc_rdim.fit.envelope import Envelope
from pymc_rdim.fit.fit import best_candidate
from pymc_rdim.learning.forecast import UNREACHED, Pricing, Visits, choose_constant
from pymc_rdim.numerics import Array, Rng, flattened, log_sum_exp, normalise, resample
from pymc_rdim.search.findings import search
from pymc_rdim.search.first_round import first_round
from pymc_rdim.search.peaks.climb import climb
from pymc_rdim.search.start import Start

# The constant. A block's trials are drawn a few at a time, so it can afford only a few for a draw.
MOST_TRIALS, FIRST_MARGIN = 3.0, 0.2  # The margin is in nats, until there are measurements.
PRICING = Pricing(1e-6, 1.0, most_trials=MOST_TRIALS)  # Within that limit, trials count as free.
ANCHORS, COSTLY_ANCHORS = 6, 2  # Every update evaluates them all.
MAX_OFFSET = 10  # Nats. A larger correction to the anchors' mean would be an accident.
BIAS_CHECKS = 12  # About so many measurements show how far that mean is from the true mass.
FIRST_DRAWS, REFIT_DRAWS, POPULATION = 2000, 500, 64  # For the anchors, and for local moves.

# A measurement's trials: the time for them, with the least and the most as (base, per coordinate).
TRIAL_SECONDS, SMALLEST_BATCH, LARGEST_BATCH = 1e-4, (16, 8), (100, 16)
STOCK = 20  # Measurements' worth of draws from the base, which all of them share.
MAX_STANDARD = 5  # Standard deviations, so that one far trial does not decide a moment.
WIDE_BOX = 128  # A coordinate whose prior is a narrower box is not moved: the base spans it.
KEPT_POINTS = 24  # Of each measurement's trials, this many are kept to refit the shape.

# Matching moments.
ATTEMPTS, FIXED_ATTEMPTS = 12, 4  # The second is for a block with nothing to move.
LEAST_ALIVE = 4  # With fewer trials of positive density, the envelope is only widened.
TRIALS_PER_EFFECTIVE = 5  # Weights are flattened until there are no more than this.
LEAST_STRETCH, MOST_STRETCH = 0.2, 3  # In one attempt.
# Stricter limits would cost attempts, and meet noise.
MATCHED_SHIFT, MATCHED_LOG_STRETCH = 0.6, 0.3
CLIMBING_ATTEMPTS, FAR_POWER = (1, 6), 0.2  # Weights that need such flattening are far off: climb.

# The fit starts again if this share of a new search's draws is far beyond the envelope's reach.
SEARCH_DRAWS, MISSED_SHARE, MISSED_RATIO = 200, 0.02, 3 * UNREACHED

BURN_IN, LEAST_MEASUREMENTS = 6, 8  # The first of so many parts of the measurements is dropped.
MOST_PARTS, TRIANGULAR_SIZE = 4, 30  # Every update evaluates the base, so it is kept simple.


def unadapted(
    posterior: Posterior, envelope: Envelope, rng: Rng, needs_walk: bool
) -> MovingEnvelope:
    """Return an envelope that stays put, with a constant that already follows."""
    draws = envelope.density.sample(rng, FIRST_DRAWS)
    draws = draws[np.isfinite(draws).all(axis=1)]
    centre, scale = robust_scale(draws, np.ones(len(draws)))
    anchors = _anchors(posterior, draws, centre, scale)
    population = draws[:POPULATION] if needs_walk else None
    fixed = BlockEnvelope(envelope.density, anchors, 0.0, population)
    level = fixed.log_c(Warp(centre, scale, centre, scale), posterior.log_density(anchors))
    wanted = min(envelope.log_c, envelope.report.log_evidence + np.log(MOST_TRIALS) - FIRST_MARGIN)
    offset = float(np.clip(wanted - level, -MAX_OFFSET, MAX_OFFSET))
    return MovingEnvelope(replace(fixed, offset=offset), centre, scale)


def _anchors(posterior: Posterior, draws: Array, centre: Array, scale: Array) -> Array:
    """Choose typical points of h, at which π/h shows the scale of π."""
    central = np.argsort(np.abs((draws - centre) / scale).max(axis=1))[: len(draws) // 2]
    return draws[np.sort(central)[: COSTLY_ANCHORS if posterior.is_costly else ANCHORS]]


class _Trials(NamedTuple):
    """Points of a moved envelope, their standard values in the base, log π, and log π/h."""

    x: Array
    standard: Array
    logp: Array
    log_ratios: Array


@dataclass(frozen=True)
class _Measurement:
    """The conditional density at one value of the others, by importance sampling."""

    others: Sequence[Array]
    warp: Warp
    x: Array
    logp: Array
    log_mass: float


class Follower:
    """Measures the conditional density as the others move, and regresses it on them.

    Parameters
    ----------
    set_others : callable
        Makes ``posterior`` the density given these values of the other variables.

    Attributes
    ----------
    moving : MovingEnvelope
        As last fitted.
    """

    def __init__(
        self,
        posterior: Posterior,
        start: MovingEnvelope,
        set_others: Callable[[Sequence[Array]], None],
        rng: Rng,
    ) -> None:
        self._posterior, self._set_others, self._rng = posterior, set_others, rng
        self._measurements: list[_Measurement] = []
        self._movable = ~posterior.rough_prior.boxed | (posterior.rough_prior.scale > WIDE_BOX)
        limits = SMALLEST_BATCH, LARGEST_BATCH
        least, most = (base + each * posterior.size for base, each in limits)
        self._count = posterior.affordable(TRIAL_SECONDS, least, most)
        self._adopt(start)
        self._latest = start.warp(())

    def _adopt(self, moving: MovingEnvelope) -> None:
        self.moving = moving
        self._draws = moving.envelope.base.sample(self._rng, STOCK * self._count)
        self._log_base = moving.envelope.base.log_density(self._draws)
        standard = (self._draws - moving.centre) / moving.scale
        self._standard = np.nan_to_num(standard).clip(-MAX_STANDARD, MAX_STANDARD)

    def measure(self, others: Sequence[Array]) -> Warp:
        """Move and stretch the envelope until it matches the density given the others."""
        warp = self.moving.warp(others) if self.moving.location else self._latest
        enough = ATTEMPTS if self._movable.any() else FIXED_ATTEMPTS
        for attempt in range(1, ATTEMPTS + 1):
            trials = self._trials(warp)
            alive = np.count_nonzero(np.isfinite(trials.log_ratios))
            if alive < LEAST_ALIVE:
                warp = replace(warp, scale=warp.scale * np.where(self._movable, MOST_STRETCH, 1))
                continue
            weights, power = flattened(trials.log_ratios, alive / TRIALS_PER_EFFECTIVE)
            warp, is_close = self._matched(warp, trials.standard, weights)
            if (is_close and power == 1) or attempt >= enough:
                self._record(others, warp, trials)
                break
            is_far = power < FAR_POWER and not self._posterior.has_integers
            if is_far and attempt in CLIMBING_ATTEMPTS:
                warp = self._climbed(warp, trials)
        self._latest = warp
        return warp

    def _trials(self, warp: Warp) -> _Trials:
        rows = self._rng.integers(len(self._draws), size=self._count)
        x = self._posterior.space.rounded(warp.forward(self._draws[rows]))
        logp = self._posterior.log_density(x)
        log_ratios = np.fmax(logp - self._log_base[rows] + warp.log_volume, -np.inf)
        return _Trials(x, self._standard[rows], logp, log_ratios)

    def _matched(self, warp: Warp, z: Array, weights: Array) -> tuple[Warp, bool]:
        """Return the map with the weighted moments, and whether it is close to the old one."""
        # Differences from the same points' plain moments have little noise when h is good.
        mean = weights @ z
        shift = np.where(self._movable, mean - z.mean(axis=0), 0.0)
        stretch = np.sqrt(weights @ (z - mean) ** 2 / z.var(axis=0))
        stretch = np.where(self._movable, stretch.clip(LEAST_STRETCH, MOST_STRETCH), 1.0)
        is_close = (np.abs(shift) < MATCHED_SHIFT) & (np.abs(np.log(stretch)) < MATCHED_LOG_STRETCH)
        location, scale = warp.location + warp.scale * shift, warp.scale * stretch
        return replace(warp, location=location, scale=scale), bool(is_close.all())

    def _climbed(self, warp: Warp, trials: _Trials) -> Warp:
        best = [trials.logp.argmax()]
        end = climb(self._posterior, trials.x[best], trials.logp[best], np.diag(warp.scale))
        scale = np.linalg.norm(end.frame[0], axis=1) if end.regular[0] else warp.scale
        return replace(
            warp,
            location=np.where(self._movable, end.x[0], warp.location),
            scale=np.where(self._movable, scale, warp.scale),
        )

    def _record(self, others: Sequence[Array], warp: Warp, trials: _Trials) -> None:
        kept = resample(normalise(trials.log_ratios), KEPT_POINTS, self._rng)
        log_mass = float(log_sum_exp(trials.log_ratios) - np.log(len(trials.x)))
        copies = [np.array(value) for value in others]
        measurement = _Measurement(copies, warp, trials.x[kept], trials.logp[kept], log_mass)
        self._measurements.append(measurement)

    def search(self, others: Sequence[Array]) -> None:
        """Look for modes where the other variables now are, and start again if some were missed."""
        posterior, rng = self._posterior, self._rng
        self._set_others(others)
        if posterior.size > JOINT_SIZE:
            return
        warp = self.measure(others)
        start = Start(warp.location[None])
        try:
            findings = search(posterior, start, rng)
        except ModelError:
            return
        assert findings is not None
        if findings.symmetric is not None:
            findings.pool.add(findings.mixture.density, first_round(posterior, findings.mixture))
        if self._missed_share(warp, findings.pool) > MISSED_SHARE:
            whole = replace(findings.posterior, structure=None)
            candidate = best_candidate(whole, replace(start, findings=findings), rng)
            assert candidate is not None
            self._measurements = []
            # Matching moments would drag separate modes out of place.
            self._movable &= candidate.search.modes == 1
            self._adopt(unadapted(posterior, Envelope.of(candidate), rng, needs_walk=True))
            self._latest = self.moving.warp(())

    def _missed_share(self, warp: Warp, pool: Pool) -> float:
        x, logp = pool.draws(SEARCH_DRAWS, self._rng)
        log_h = self.moving.envelope.base.log_density(warp.backward(x)) - warp.log_volume
        return float(np.mean(logp - log_h - pool.log_evidence > np.log(MISSED_RATIO)))

    def refit(self) -> None:
        """Fit the regressions, the shape and the constant to the later measurements."""
        seen = self._measurements[len(self._measurements) // BURN_IN :]
        if len(seen) < LEAST_MEASUREMENTS:
            return
        moving = self.moving.regressed([m.others for m in seen], [m.warp for m in seen])
        # From here on, each has the map that the chain will use, and not the one that was measured.
        seen = [replace(m, warp=moving.warp(m.others)) for m in seen]
        u = np.concatenate([m.warp.backward(m.x) for m in seen])
        logp = np.concatenate([m.logp - m.log_mass + m.warp.log_volume for m in seen])
        base = self._shape(u, logp)

        draws = base.sample(self._rng, REFIT_DRAWS)
        anchors = _anchors(self._posterior, draws, moving.centre, moving.scale)
        visits = Visits(u, logp - base.log_density(u), np.full(len(u), 1 / len(u)))
        forecast = choose_constant(visits, 0.0, PRICING)
        offset = forecast.log_c - self._bias(BlockEnvelope(base, anchors, 0.0, None), seen)
        population = draws[:POPULATION] if forecast.autocorrelation_time > POOR_TIME else None
        self._adopt(replace(moving, envelope=BlockEnvelope(base, anchors, offset, population)))

    def _bias(self, envelope: BlockEnvelope, seen: Sequence[_Measurement]) -> float:
        """Return by how many nats the anchors' mean of π/h usually exceeds the measured mass."""
        biases = []
        for m in seen[:: max(1, len(seen) // BIAS_CHECKS)]:
            self._set_others(m.others)
            logps = self._posterior.log_density(m.warp.forward(envelope.anchors))
            biases.append(envelope.log_c(m.warp, logps) - m.log_mass)
        return float(np.clip(np.median(biases), -MAX_OFFSET, MAX_OFFSET))

    def _shape(self, u: Array, logp: Array) -> Density:
        """Fit the base density to the standardised points, with whole measurements held out."""
        held_out = np.arange(len(u)) // KEPT_POINTS % HELD_OUT_EVERY == 0
        x, tests = u[~held_out], u[held_out]
        weights = np.full(len(x), 1 / len(x))
        modes = Mixture.of([(1.0, fit_student(x, weights))])
        sample = WeightedSample(self._posterior, modes, x, weights, MOST_PARTS)
        candidates = [*modes.components, self.moving.envelope.base, *student_mixture(sample)]
        if self._posterior.size <= TRIANGULAR_SIZE:
            candidates += by_influence(sample)
        core = stack(candidates, tests, logp[held_out], np.ones(len(tests)), MOST_PARTS)
        return DefensiveMixture(core, modes).density
