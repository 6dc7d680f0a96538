"""Learning how a block's envelope and constant should follow the other variables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pymc_rdim.densities import features as kinds
from pymc_rdim.densities.family import Knowledge
from pymc_rdim.densities.features import ONE, Atoms, Regression, atom
from pymc_rdim.densities.mixture import Density, Mixture
from pymc_rdim.densities.regression import least_squares, select
from pymc_rdim.densities.student.fit import fit_student, mixture_components, robust_scale
from pymc_rdim.densities.triangular.fit import by_influence
from pymc_rdim.errors import ModelError
from pymc_rdim.exact.block_envelope import Conditional, Warp
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.fit.candidate import Draft
from pymc_rdim.fit.envelope import Envelope
from pymc_rdim.fit.first_round import explore
from pymc_rdim.fit.fit import frozen
from pymc_rdim.fit.forecast import UNREACHED, choose_constant
from pymc_rdim.fit.learn import refine
from pymc_rdim.fit.stacking import stack
from pymc_rdim.numerics import Array, Rng, flattened, log_sum_exp, normalise, resample
from pymc_rdim.search.climb import climb

MOST_TRIALS = 3.0
POPULATION = 64
KEPT_POINTS = 24  # Of each measurement's trials, this many are kept to refit the shape.


@dataclass(frozen=True)
class _Measurement:
    """The conditional density at one value of the others, by importance sampling."""

    others: Sequence[Array]
    warp: Warp
    x: Array
    logp: Array
    log_mass: float


def unadapted(problem: Problem, envelope: Envelope, rng: Rng, is_given: bool) -> Conditional:
    """Return a conditional envelope that stays put, with a constant that already follows."""
    draws = envelope.density.sample(rng, 2000)
    draws = draws[np.isfinite(draws).all(axis=1)]
    centre, scale = robust_scale(draws, np.ones(len(draws)))
    anchors = _anchors(problem, envelope.density, draws, centre, scale)
    fixed = Conditional(
        envelope.density,
        centre,
        scale,
        anchors,
        draws[:POPULATION],
        offset=0.0,
        needs_walk=not is_given,
    )
    warp = fixed.warp(())
    level = fixed.log_c(warp, problem.log_density(warp.forward(anchors)))
    wanted = min(envelope.log_c, envelope.report.log_evidence + np.log(MOST_TRIALS) - 0.2)
    return replace(fixed, offset=float(np.clip(wanted - level, -10, 10)))


def _anchors(problem: Problem, base: Density, draws: Array, centre: Array, scale: Array) -> Array:
    """Choose typical points of h, at which π/h shows the scale of π."""
    central = np.argsort(np.abs((draws - centre) / scale).max(axis=1))[: len(draws) // 2]
    return draws[np.sort(central)[: 2 if problem.is_costly else 6]]


class Learner:
    """Measures the conditional density as the others move, and regresses it on them.

    Parameters
    ----------
    set_others : callable
        Makes ``problem`` the density given these values of the other variables.
    """

    def __init__(
        self,
        problem: Problem,
        start: Conditional,
        set_others: Callable[[Sequence[Array]], None],
        rng: Rng,
    ) -> None:
        self._problem, self._set_others, self._rng = problem, set_others, rng
        self._measurements: list[_Measurement] = []
        self._movable = ~problem.reference.boxed | (problem.reference.scale > 128)
        self._count = problem.affordable(1e-4, 16 + 8 * problem.size, 100 + 16 * problem.size)
        self._adopt(start)
        self._latest = start.warp(())

    def _adopt(self, conditional: Conditional) -> None:
        self.conditional = conditional
        self._draws = conditional.base.sample(self._rng, 20 * self._count)
        self._log_base = conditional.base.log_density(self._draws)
        standard = (self._draws - conditional.centre) / conditional.scale
        self._standard = np.nan_to_num(standard).clip(-5, 5)

    def measure(self, others: Sequence[Array]) -> Warp:
        """Move and stretch the envelope until it matches the density given the others."""
        problem, conditional = self._problem, self.conditional
        warp = conditional.warp(others) if conditional.location else self._latest
        for attempt in range(12):
            rows = self._rng.integers(len(self._draws), size=self._count)
            x, z = problem.space.rounded(warp.forward(self._draws[rows])), self._standard[rows]
            logp = problem.log_density(x)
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
            if attempt in (0, 5) and power < 0.2 and not problem.space.is_integer.any():
                warp = self._climbed(warp, x[logp.argmax()], logp.max())
        self._latest = warp
        return warp

    def _climbed(self, warp: Warp, x: Array, logp: float) -> Warp:
        end = climb(self._problem, x[None], np.array([logp]), np.diag(warp.scale))
        scale = np.linalg.norm(end.frame[0], axis=1) if end.regular[0] else warp.scale
        return replace(
            warp,
            location=np.where(self._movable, end.x[0], warp.location),
            scale=np.where(self._movable, scale, warp.scale),
        )

    def search(self, others: Sequence[Array]) -> None:
        """Look for modes where the other variables now are, and start again if some were missed."""
        problem, conditional = self._problem, self.conditional
        self._set_others(others)
        if problem.size > problem.effort.joint_size:
            return
        warp = self.measure(others)
        try:
            start = explore(replace(problem, starts=warp.location[None]), self._rng)
        except ModelError:
            return
        x, logp = start.pool.draws(200, self._rng)
        log_h = conditional.base.log_density(warp.backward(x)) - warp.log_volume
        if np.mean(logp - log_h - start.pool.log_evidence > np.log(3 * UNREACHED)) > 0.02:
            envelope = frozen(refine(start, self._rng)[0])
            self._measurements = []
            # Matching moments would drag separate modes out of place.
            self._movable &= start.modes == 1
            self._adopt(unadapted(problem, envelope, self._rng, is_given=False))
            self._latest = self.conditional.warp(())

    def refit(self) -> None:
        """Fit the regressions, the shape and the constant to the later measurements."""
        seen = self._measurements[len(self._measurements) // 6 :]
        if len(seen) < 8:
            return
        conditional = _regressed(self.conditional, seen)
        warps = [conditional.warp(m.others) for m in seen]
        u = np.concatenate([warp.backward(m.x) for warp, m in zip(warps, seen, strict=True)])
        logp = np.concatenate(
            [m.logp - m.log_mass + warp.log_volume for warp, m in zip(warps, seen, strict=True)]
        )
        base = self._shape(u, logp)
        draws = base.sample(self._rng, 500)
        anchors = _anchors(self._problem, base, draws, conditional.centre, conditional.scale)
        conditional = replace(
            conditional, base=base, anchors=anchors, population=draws[:POPULATION], offset=0.0
        )
        weights = np.full(len(u), 1 / len(u))
        plan = choose_constant(
            logp - base.log_density(u), weights, 0.0, 1e-6, 1.0, None, MOST_TRIALS
        )
        biases = []
        for warp, measurement in list(zip(warps, seen, strict=True))[:: max(1, len(seen) // 12)]:
            self._set_others(measurement.others)
            logps = self._problem.log_density(warp.forward(anchors))
            biases.append(conditional.log_c(warp, logps) - measurement.log_mass)
        offset = plan.log_c - float(np.clip(np.median(biases), -10, 10))
        self._adopt(
            replace(
                conditional,
                offset=offset,
                needs_walk=plan.autocorrelation_time > self._problem.effort.poor_time,
            )
        )

    def _shape(self, u: Array, logp: Array) -> Density:
        """Fit the base density to the standardised points."""
        held_out = np.arange(len(u)) // KEPT_POINTS % 3 == 0
        x, weights = u[~held_out], np.full((~held_out).sum(), 1 / (~held_out).sum())
        modes = Mixture.of([(1.0, fit_student(x, weights))])
        known = Knowledge(self._problem, modes, x, weights, most_parts=4)
        candidates = [*modes.components, self.conditional.base, *mixture_components(known)]
        candidates += by_influence(known) if self._problem.size <= 30 else []
        unseen = u[held_out], logp[held_out], np.ones(held_out.sum())
        return Draft(stack(candidates, *unseen, most=4), modes).density


def _regressed(conditional: Conditional, seen: Sequence[_Measurement]) -> Conditional:
    inputs = np.array([Conditional.summarise(m.others) for m in seen])
    centre, scale = inputs.mean(axis=0), inputs.std(axis=0)
    scale = np.where(scale > 0, scale, np.inf)
    atoms = Atoms(np.ascontiguousarray(((inputs - centre) / scale).T))
    locations = np.array([m.warp.location for m in seen]).T
    log_scales = np.log([m.warp.scale for m in seen]).T
    return replace(
        conditional,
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
