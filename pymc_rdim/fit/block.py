"""Learning how a block's envelope and constant should follow the other variables.

While tuning, the block's conditional density is measured by importance sampling at some of the others'
values. Its location and scale are regressed on those, and its standardised shape is fitted to all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pymc_rdim.budgets import JOINT_SIZE, POOR_TIME
from pymc_rdim.densities.basis import features as kinds
from pymc_rdim.densities.basis.features import ONE, Atoms, Regression, atom
from pymc_rdim.densities.basis.regression import least_squares, select
from pymc_rdim.densities.defensive import DefensiveMixture
from pymc_rdim.densities.family import WeightedSample
from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.densities.stacking import stack
from pymc_rdim.densities.student.fit import fit_student, robust_scale, student_mixture
from pymc_rdim.densities.triangular.density import MAX_LOG_SCALE
from pymc_rdim.densities.triangular.fit import by_influence
from pymc_rdim.errors import ModelError
from pymc_rdim.exact.block import BlockChain, BlockEnvelope, Warp
from pymc_rdim.exact.proposals import Density
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.fit.envelope import Envelope
from pymc_rdim.fit.fit import best_candidate
from pymc_rdim.learning.forecast import UNREACHED, Pricing, Visits, choose_constant
from pymc_rdim.numerics import Array, Rng, flattened, log_sum_exp, normalise, resample
from pymc_rdim.search.findings import search
from pymc_rdim.search.first_round import first_round
from pymc_rdim.search.peaks.climb import climb
from pymc_rdim.search.start import Start

MOST_TRIALS = 3.0
POPULATION = 64
KEPT_POINTS = 24  # Of each measurement's trials, this many are kept to refit the shape.
REFITS = (24, 100, 400, 1600, 6400)


@dataclass(frozen=True, eq=False)
class Following:
    """A block's envelope, moved and stretched by regressions on the other variables."""

    envelope: BlockEnvelope
    centre: Array
    scale: Array
    input_centre: Array | None = None
    input_scale: Array | None = None
    location: Regression | None = None
    log_scale: Regression | None = None

    @staticmethod
    def summarise(others: Sequence[Array]) -> Array:
        """Flatten the others, adding each vector's mean and log spread for hyperparameters."""
        vectors = [value for value in others if value.size > 3]
        summaries = [[v.mean(), 0.5 * np.log(v.var() + 1e-300)] for v in vectors]
        return np.concatenate([*(value.ravel() for value in others), *summaries], dtype=float)

    def warp(self, others: Sequence[Array]) -> Warp:
        """Return the map for these values of the others."""
        if self.location is None or self.log_scale is None:
            return Warp(self.centre, self.scale, self.centre, self.scale)
        atoms = Atoms(((self.summarise(others) - self.input_centre) / self.input_scale)[:, None])
        stretch = self.log_scale(atoms)[:, 0] - np.log(self.scale)
        scale = self.scale * np.exp(stretch.clip(-MAX_LOG_SCALE, MAX_LOG_SCALE))
        return Warp(self.centre, self.scale, self.location(atoms)[:, 0], scale)


class AdaptingBlock:
    """Updates a block, and until `freeze` learns how its envelope should follow the others.

    Parameters
    ----------
    set_others : callable
        Makes ``posterior`` the density given these values of the other variables.
    adapts : bool
        False if the envelope is the user's.
    log_c : float, optional
        The user's constant, in place of one that follows the others.
    """

    def __init__(
        self,
        posterior: Posterior,
        envelope: Envelope,
        set_others: Callable[[Sequence[Array]], None],
        rng: Rng,
        adapts: bool,
        log_c: float | None,
    ) -> None:
        self._posterior, self._set_others, self._rng, self._log_c = (
            posterior,
            set_others,
            rng,
            log_c,
        )
        start = _unadapted(posterior, envelope.bound(posterior), rng, needs_walk=adapts)
        self._follower = _Follower(posterior, start, set_others, rng) if adapts else None
        self._updates = 0
        self._adopt(start)

    def _adopt(self, following: Following) -> None:
        # Trials that were drawn under an older envelope are dropped with it.
        self._following = following
        self._chain = BlockChain(self._posterior, following.envelope, self._rng, self._log_c)

    def freeze(self) -> None:
        """Stop learning."""
        if self._follower is not None:
            self._follower.refit()
            self._adopt(self._follower.following)
            self._follower = None

    def update(self, x: Array, others: Sequence[Array]) -> tuple[Array, dict[str, Any]]:
        """Make one transition from x; return the new state and the statistics."""
        self._updates += 1
        follower = self._follower
        if follower is not None and self._updates in REFITS:
            follower.refit()
            follower.search(others)
            self._adopt(follower.following)
        self._set_others(others)
        period = 1 if self._updates < REFITS[0] else 8 if self._posterior.is_costly else 3
        if follower is not None and self._updates % period == 0:
            return self._chain.update(x, follower.measure(others))
        return self._chain.update(x, self._following.warp(others))


@dataclass(frozen=True)
class _Measurement:
    """The conditional density at one value of the others, by importance sampling."""

    others: Sequence[Array]
    warp: Warp
    x: Array
    logp: Array
    log_mass: float


def _unadapted(posterior: Posterior, envelope: Envelope, rng: Rng, needs_walk: bool) -> Following:
    """Return an envelope that stays put, with a constant that already follows."""
    draws = envelope.density.sample(rng, 2000)
    draws = draws[np.isfinite(draws).all(axis=1)]
    centre, scale = robust_scale(draws, np.ones(len(draws)))
    anchors = _anchors(posterior, draws, centre, scale)
    fixed = BlockEnvelope(
        envelope.density, anchors, 0.0, draws[:POPULATION] if needs_walk else None
    )
    level = fixed.log_c(Warp(centre, scale, centre, scale), posterior.log_density(anchors))
    wanted = min(envelope.log_c, envelope.report.log_evidence + np.log(MOST_TRIALS) - 0.2)
    return Following(replace(fixed, offset=float(np.clip(wanted - level, -10, 10))), centre, scale)


def _anchors(posterior: Posterior, draws: Array, centre: Array, scale: Array) -> Array:
    """Choose typical points of h, at which π/h shows the scale of π."""
    central = np.argsort(np.abs((draws - centre) / scale).max(axis=1))[: len(draws) // 2]
    return draws[np.sort(central)[: 2 if posterior.is_costly else 6]]


class _Follower:
    """Measures the conditional density as the others move, and regresses it on them.

    Parameters
    ----------
    set_others : callable
        Makes ``posterior`` the density given these values of the other variables.
    """

    def __init__(
        self,
        posterior: Posterior,
        start: Following,
        set_others: Callable[[Sequence[Array]], None],
        rng: Rng,
    ) -> None:
        self._posterior, self._set_others, self._rng = posterior, set_others, rng
        self._measurements: list[_Measurement] = []
        self._movable = ~posterior.rough_prior.boxed | (posterior.rough_prior.scale > 128)
        self._count = posterior.affordable(1e-4, 16 + 8 * posterior.size, 100 + 16 * posterior.size)
        self._adopt(start)
        self._latest = start.warp(())

    def _adopt(self, following: Following) -> None:
        self.following = following
        self._draws = following.envelope.base.sample(self._rng, 20 * self._count)
        self._log_base = following.envelope.base.log_density(self._draws)
        standard = (self._draws - following.centre) / following.scale
        self._standard = np.nan_to_num(standard).clip(-5, 5)

    def measure(self, others: Sequence[Array]) -> Warp:
        """Move and stretch the envelope until it matches the density given the others."""
        posterior, following = self._posterior, self.following
        warp = following.warp(others) if following.location else self._latest
        for attempt in range(12):
            rows = self._rng.integers(len(self._draws), size=self._count)
            x, z = posterior.space.rounded(warp.forward(self._draws[rows])), self._standard[rows]
            logp = posterior.log_density(x)
            log_ratios = np.fmax(logp - self._log_base[rows] + warp.log_volume, -np.inf)
            alive = np.isfinite(log_ratios)
            if alive.sum() < 4:
                warp = replace(warp, scale=warp.scale * np.where(self._movable, 3, 1))
                continue
            weights, power = flattened(log_ratios, alive.sum() / 5)
            # Differences from the same points' plain moments have little noise when h is good.
            mean = weights @ z
            shift = (mean - z.mean(axis=0)) * self._movable
            ratio = np.sqrt(weights @ (z - mean) ** 2 / z.var(axis=0)).clip(0.2, 3) ** self._movable
            matched = power == 1 and np.abs(shift).max() < 0.6 and np.abs(np.log(ratio)).max() < 0.3
            warp = replace(
                warp, location=warp.location + warp.scale * shift, scale=warp.scale * ratio
            )
            if matched or (attempt >= 3 and not self._movable.any()) or attempt == 11:
                kept = resample(normalise(log_ratios), KEPT_POINTS, self._rng)
                log_mass = float(log_sum_exp(log_ratios) - np.log(len(x)))
                copies = [np.array(value) for value in others]
                self._measurements.append(_Measurement(copies, warp, x[kept], logp[kept], log_mass))
                break
            if attempt in (0, 5) and power < 0.2 and not posterior.has_integers:
                warp = self._climbed(warp, x[logp.argmax()], logp.max())
        self._latest = warp
        return warp

    def _climbed(self, warp: Warp, x: Array, logp: float) -> Warp:
        end = climb(self._posterior, x[None], np.array([logp]), np.diag(warp.scale))
        scale = np.linalg.norm(end.frame[0], axis=1) if end.regular[0] else warp.scale
        return replace(
            warp,
            location=np.where(self._movable, end.x[0], warp.location),
            scale=np.where(self._movable, scale, warp.scale),
        )

    def search(self, others: Sequence[Array]) -> None:
        """Look for modes where the other variables now are, and start again if some were missed."""
        posterior, base, rng = self._posterior, self.following.envelope.base, self._rng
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
        x, logp = findings.pool.draws(200, rng)
        log_h = base.log_density(warp.backward(x)) - warp.log_volume
        if np.mean(logp - log_h - findings.pool.log_evidence > np.log(3 * UNREACHED)) > 0.02:
            whole = replace(findings.posterior, structure=None)
            candidate = best_candidate(whole, replace(start, findings=findings), rng)
            assert candidate is not None
            self._measurements = []
            # Matching moments would drag separate modes out of place.
            self._movable &= candidate.search.modes == 1
            self._adopt(_unadapted(posterior, Envelope.of(candidate), rng, needs_walk=True))
            self._latest = self.following.warp(())

    def refit(self) -> None:
        """Fit the regressions, the shape and the constant to the later measurements."""
        seen = self._measurements[len(self._measurements) // 6 :]
        if len(seen) < 8:
            return
        following = _regressed(self.following, seen)
        warps = [following.warp(m.others) for m in seen]
        u = np.concatenate([warp.backward(m.x) for warp, m in zip(warps, seen, strict=True)])
        logp = np.concatenate(
            [m.logp - m.log_mass + warp.log_volume for warp, m in zip(warps, seen, strict=True)]
        )
        base = self._shape(u, logp)
        draws = base.sample(self._rng, 500)
        anchors = _anchors(self._posterior, draws, following.centre, following.scale)
        envelope = BlockEnvelope(base, anchors, 0.0, None)
        visits = Visits(u, logp - base.log_density(u), np.full(len(u), 1 / len(u)))
        forecast = choose_constant(visits, 0.0, Pricing(1e-6, 1.0, most_trials=MOST_TRIALS))
        biases = []
        for warp, measurement in list(zip(warps, seen, strict=True))[:: max(1, len(seen) // 12)]:
            self._set_others(measurement.others)
            logps = self._posterior.log_density(warp.forward(anchors))
            biases.append(envelope.log_c(warp, logps) - measurement.log_mass)
        offset = forecast.log_c - float(np.clip(np.median(biases), -10, 10))
        population = draws[:POPULATION] if forecast.autocorrelation_time > POOR_TIME else None
        envelope = replace(envelope, offset=offset, population=population)
        self._adopt(replace(following, envelope=envelope))

    def _shape(self, u: Array, logp: Array) -> Density:
        """Fit the base density to the standardised points."""
        held_out = np.arange(len(u)) // KEPT_POINTS % 3 == 0
        x, weights = u[~held_out], np.full((~held_out).sum(), 1 / (~held_out).sum())
        modes = Mixture.of([(1.0, fit_student(x, weights))])
        sample = WeightedSample(self._posterior, modes, x, weights, most_parts=4)
        candidates = [*modes.components, self.following.envelope.base, *student_mixture(sample)]
        candidates += by_influence(sample) if self._posterior.size <= 30 else []
        unseen = u[held_out], logp[held_out], np.ones(held_out.sum())
        return DefensiveMixture(stack(candidates, *unseen, most=4), modes).density


def _regressed(following: Following, seen: Sequence[_Measurement]) -> Following:
    inputs = np.array([Following.summarise(m.others) for m in seen])
    centre, scale = inputs.mean(axis=0), inputs.std(axis=0)
    scale = np.where(scale > 0, scale, np.inf)
    atoms = Atoms(np.ascontiguousarray(((inputs - centre) / scale).T))
    locations = np.array([m.warp.location for m in seen]).T
    log_scales = np.log([m.warp.scale for m in seen]).T
    return replace(
        following,
        input_centre=centre,
        input_scale=scale,
        location=_sparse_fit(atoms, locations, np.exp(-2 * log_scales)),
        log_scale=_sparse_fit(atoms, log_scales, np.ones_like(log_scales)),
    )


def _sparse_fit(atoms: Atoms, targets: Array, precisions: Array) -> Regression:
    """Regress each target on all inputs linearly, and on curves of the most relevant few."""
    count = targets.shape[1]
    linear = [(ONE, ONE), *((atom(i, kinds.LINEAR), ONE) for i in range(len(atoms.standard)))]
    linear_features = atoms.features(np.array(linear))
    columns: dict[tuple[int, int], Array] = {}
    for row, (target, precision) in enumerate(zip(targets, precisions, strict=True)):
        weights = precision / precision.sum()
        strongest = select(linear_features, target, weights, 1, count, most=4)[1:] - 1
        relevant = np.union1d(strongest, np.arange(len(atoms.standard))[-6:]).tolist()
        shapes = (kinds.SQUARE, *kinds.BENDS, *kinds.STEPS)
        pairs = linear + [(atom(i, kind), ONE) for i in relevant for kind in shapes]
        gates = [atom(i, kind) for i in relevant for kind in (kinds.LINEAR, *kinds.STEPS[1:4])]
        pairs += [
            (atom(i, kinds.LINEAR), b) for i in relevant for b in gates if b // kinds.KINDS != i
        ]
        features = atoms.features(np.array(pairs))
        chosen = select(features, target, weights, 1, count, most=min(30, count // 6))
        for index, value in zip(
            chosen, least_squares(features[chosen], target, weights), strict=True
        ):
            columns.setdefault(pairs[index], np.zeros(len(targets)))[row] = value
    return Regression(np.array(list(columns)), np.column_stack(list(columns.values())))
