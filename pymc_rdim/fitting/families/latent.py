"""The latent Gaussian family, fitted to the typical set and not at the mode.

Its quadratics take the mean gradient and the mean Hessian of their terms under the Gaussian itself,
which is the variational fixed point of Opper and Archambeau (2009).
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

from pymc_rdim.envelopes.conditioned import Conditioned
from pymc_rdim.envelopes.density import Mixture
from pymc_rdim.envelopes.ellipsoid import Frame
from pymc_rdim.envelopes.latent import SPAN_TOLERANCE, LatentGaussian, Regional, Sites, Split
from pymc_rdim.envelopes.moves import POINT, Path
from pymc_rdim.envelopes.precision import Layout, Sparsity, differences, factorisation_seconds
from pymc_rdim.fitting.climb import climb
from pymc_rdim.fitting.draft import Fit
from pymc_rdim.fitting.marginal import (
    Marginal,
    Proposal,
    Sample,
    assemble,
    fit_marginal,
    marginal_problem,
)
from pymc_rdim.fitting.paths import choose_path, propose, refresh
from pymc_rdim.fitting.problem import Problem
from pymc_rdim.fitting.search import finite_start
from pymc_rdim.fitting.sparsity import coloured, find_pattern, lay_out
from pymc_rdim.numerics import Array, Rng, normalise

_log = logging.getLogger(__name__)

DIFFERENCE = 0.4  # Standard deviations in a difference; wide enough to see a kink.
MAX_SPAN, SPAN_FLOATS = 200, 2**23
MAX_TRIAL_SECONDS = 0.05
RESTARTS = 3

Latent = LatentGaussian | Regional


class _Cloud(NamedTuple):
    """A Gaussian for θ at one φ, held as fixed standard draws and their images."""

    shared: Array
    mean: Array
    offsets: Array
    diagonal: Array

    def towards(self, other: "_Cloud", share: float) -> "_Cloud":
        """Blend two. Their factors are triangular alike, so the diagonals blend too."""
        return _Cloud(*(a + share * (b - a) for a, b in zip(self, other, strict=True)))

    @property
    def points(self) -> Array:
        return np.vstack([self.mean + self.offsets, self.mean - self.offsets])


@dataclass(frozen=True, eq=False)
class _Fitter:
    """What stays the same while a conditional is fitted."""

    problem: Problem
    split: Split
    layout: Layout
    site_sparsity: Sparsity
    draws: Array

    @property
    def is_exact(self) -> bool:
        return self.split.is_gaussian

    @property
    def few(self) -> int:
        """How many of the antithetic pairs stand behind a mean while searching."""
        return len(self.draws) // 6

    def density(self, conditional: Latent, marginal: Marginal | None = None) -> Conditioned:
        of_shared = marginal.fit.density if marginal else None
        return Conditioned(self.split.shared, self.split.latent, of_shared, conditional)

    def log_density(self, shared: Array, latent: Array) -> Array:
        x = np.empty((len(latent), self.problem.size))
        x[:, self.split.shared], x[:, self.split.latent] = shared, latent
        return self.problem.log_density(x)

    def bound(self, cloud: _Cloud) -> float:
        """Return the variational lower bound on log π(φ), up to a constant."""
        return self.log_density(cloud.shared, cloud.points).mean() + np.log(cloud.diagonal).sum()

    def cloud(self, conditional: Latent, shared: Array, pairs: int) -> _Cloud:
        frame = conditional.frames(shared[None])
        diagonal = frame.diagonal[0] * conditional.scale
        return _Cloud(shared, frame.mean[0], frame.stretch(self.draws[:pairs]), diagonal)

    def sites(self, cloud: _Cloud) -> Sites:
        sparsity, points = self.site_sparsity, cloud.points
        shared = np.tile(cloud.shared, (len(points), 1))
        if self.is_exact:
            return Sites(np.empty(0), np.empty(0), scipy.sparse.csr_array((0, 0)))
        u = self.split.predictors(shared, points)
        anchor, scores = u.mean(axis=0), self.split.scores(shared, u)
        step = np.maximum(DIFFERENCE * u.std(axis=0), 1e-6 * np.abs(anchor) + 1e-12)
        signs = np.where(np.arange(len(u)) % 2, 1.0, -1.0)[:, None]
        products = [
            np.mean(signs * (scores - self.split.scores(shared, u + signs * step * seed)), axis=0)
            for seed in sparsity.seeds
        ]
        entries = np.nan_to_num(sparsity.read(np.array(products)) / step[sparsity.columns])
        sites = Sites(anchor, scores.mean(axis=0), sparsity.matrix(entries))
        if self.split.blocks is None:
            return sites
        reach = step / DIFFERENCE
        ends = self.split.scores(shared[:2], anchor + np.outer([-1, 1], reach))
        return replace(sites, reach=reach, ends=ends, blocks=self.split.blocks)

    def conditional(self, cloud: _Cloud) -> LatentGaussian:
        """Return the conditional whose quadratics match the cloud, damped if it has to be."""
        sparsity, nothing = self.layout.sparsity, np.empty((0, 0))
        cost = self.problem.gradient_cost + 2e-8 * (
            self.problem.size + len(self.site_sparsity.rows)
        )
        rough = LatentGaussian(
            self.layout,
            self.sites(cloud),
            cloud.mean,
            cloud.diagonal,
            **dict.fromkeys(
                ("typical_entries", "typical_slope", "ridge", "span", "probes"), nothing
            ),
            slope_cost=cost,
            model=self.split,
        )
        (entries,), (slope,) = rough.measured(cloud.shared[None])
        is_diagonal = sparsity.rows == sparsity.columns
        unit = np.abs(sparsity.matrix(entries).diagonal()).clip(1e-8) ** -0.5
        scaled = replace(
            rough,
            scale=rough.scale * unit,
            typical_entries=entries * unit[sparsity.rows] * unit[sparsity.columns],
            typical_slope=slope * unit,
        )
        for damping in (0.0, *np.logspace(-4, 4, 17)):
            if not (damped := replace(scaled, ridge=2 * damping * is_diagonal)).typical.failed[0]:
                return replace(damped, ridge=4 * damping * is_diagonal) if damping else damped
        raise np.linalg.LinAlgError("no damping makes the precision positive definite")

    def settle(self, cloud: _Cloud, most: int = 60) -> tuple[LatentGaussian, _Cloud, float]:
        """Take damped Newton steps at one φ, in the mean and the spread together."""
        bound = self.bound(cloud)
        for _ in range(most):
            conditional = self.conditional(cloud)
            aim = self._typical_cloud(conditional, cloud)
            if self.is_exact:
                return conditional, aim, self.bound(aim)
            before = bound
            for share in 0.3 ** np.arange(12):
                if (value := self.bound(nearer := cloud.towards(aim, share))) > before:
                    cloud, bound = nearer, value
                    break
                if value > before - 0.1:
                    break
            if not bound > before + 0.1:
                break
        return conditional, cloud, bound

    def _typical_cloud(self, conditional: LatentGaussian, like: _Cloud) -> _Cloud:
        frame = conditional.typical
        offsets = frame.stretch(self.draws[: len(like.offsets)])
        return _Cloud(like.shared, frame.mean[0], offsets, frame.diagonal[0] * conditional.scale)

    def tight_cloud(self, x: Array) -> _Cloud:
        """Return a cloud so small that the first step is Newton's own."""
        scale = 1e-3 * np.minimum(self.problem.reference.scale, 1)[self.split.latent]
        diagonal = scale[self.layout.order]
        offsets = self.layout.offsets(self.draws[: self.few] * diagonal)
        return _Cloud(x[self.split.shared], x[self.split.latent], offsets, diagonal)

    def marginal(self, conditional: Latent) -> Problem:
        """Return the problem of φ: exact if the model is Gaussian given φ, or else a bound."""
        density, pair = self.density(conditional), self.draws[:1]

        def of_block(shared: Array) -> Array:
            frame: Frame = conditional.frames(shared)
            offset = 0 if self.is_exact else frame.stretch(np.tile(pair, (len(shared), 1)))
            sides = [1] if self.is_exact else [1, -1]
            values = [self.log_density(shared, frame.mean + side * offset) for side in sides]
            return np.mean(values, axis=0) + frame.log_volume

        return marginal_problem(
            self.problem,
            self.split.shared,
            lambda shared: np.concatenate(
                [of_block(shared[r]) for r in density.blocks(len(shared))]
            ),
            conditional.cost + 2 * self.problem.cost,
            calls=5,
        )


def latent_gaussian(problem: Problem, rng: Rng) -> list[Proposal]:
    """Propose an envelope for each way in which the model splits into φ and a latent θ."""
    return [
        Proposal(
            len(split.shared) + 3 * (not split.is_gaussian), partial(_fit, problem, split, rng)
        )
        for split in problem.splits()
    ]


def _prepared(problem: Problem, split: Split, x: Array, rng: Rng) -> _Fitter | None:
    """Find the sparsity of the quadratics and of Q; return None if Q would be too large."""
    shared, latent, resolution = x[None, split.shared], x[split.latent], problem.space.resolution
    (anchor,) = split.predictors(shared, latent[None])

    def at_start(function: Callable[..., Array], *more: object) -> Callable[[Array], Array]:
        return lambda rows: function(shared.repeat(len(rows), axis=0), rows, *more)

    site_sparsity = Sparsity(*[np.empty(0, int)] * 3)
    if len(anchor):
        step = np.full(len(anchor), 0.05)
        pattern = find_pattern(at_start(split.scores), anchor, step, resolution, rng)
        if pattern is None:
            return None
        site_sparsity = coloured(pattern)
    generic = site_sparsity.matrix(rng.uniform(1, 2, len(site_sparsity.rows)))
    slopes = at_start(split.slopes, partial(Sites(anchor, anchor, generic).gradient, anchor, 1.0))
    owners = problem.space.spread(np.arange(len(problem.space.names)))[split.latent]
    layouts, plain = [], np.full(len(latent), -1)
    for previous in [split.previous, plain] if (split.previous >= 0).any() else [plain]:
        basis, scale = differences(previous), np.ones(len(latent))
        pattern = find_pattern(
            lambda y, basis=basis: slopes(latent + y @ basis.T) @ basis,  # type: ignore[misc]
            0 * latent,
            scale,
            resolution,
            rng,
        )
        if pattern is not None:
            layouts.append(lay_out(pattern, owners, previous))
            if layouts[-1].floats < len(latent) ** 2 / 10:
                break

    def seconds(layout: Layout) -> float:
        return factorisation_seconds(len(latent), layout.band, layout.bandwidth)

    layout = min(layouts, key=seconds, default=None)
    if layout is None or (len(split.shared) and seconds(layout) > MAX_TRIAL_SECONDS):
        return None
    _log.debug(
        "latent: %d shared, %d predictors in %d colours; band %d x %d of %d, in %d colours",
        *(len(split.shared), len(anchor), len(site_sparsity.seeds), layout.band, layout.bandwidth),
        *(len(latent), len(layout.sparsity.seeds)),
    )
    draws = rng.standard_normal((problem.effort.site_pairs.at(problem.cost), len(latent)))
    return _Fitter(problem, split, layout, site_sparsity, draws)


def _fit(problem: Problem, split: Split, rng: Rng) -> Fit | None:
    problem.announce("fitting the latent variables")
    x = finite_start(problem, rng)
    if (fitter := _prepared(problem, split, x, rng)) is None:
        return None
    conditional, cloud, frame = _centred(fitter, x, rng)
    if not (split.is_gaussian or _is_trusted(fitter, conditional, cloud, rng)):
        return None
    conditional = _with_span(conditional, cloud.shared, 3 * frame, rng)
    if (
        split.is_gaussian
        and len(conditional.span) == 2
        and conditional.layout.floats > 30 * problem.size
    ):
        fitter = replace(fitter, layout=_diagonalised(conditional))
        conditional = fitter.conditional(cloud._replace(diagonal=np.ones(len(cloud.mean))))
    pilot = cloud.shared + rng.standard_normal((problem.effort.pilot_points, len(frame))) @ (
        1.3 * frame.T
    )
    path = (
        POINT
        if split.is_gaussian
        else choose_path(
            problem, fitter.density(conditional), pilot, problem.effort.latent_path, rng
        )
    )
    if path is None:
        return None
    marginal = None
    if len(split.shared):
        marginal = fit_marginal(fitter.marginal(conditional), cloud.shared, rng)
    if split.is_gaussian:
        return assemble(problem, fitter.density(conditional, marginal), marginal, path, rng)
    whitener = np.linalg.inv(marginal.draft.main_mode.factor if marginal else frame).T
    return _confirmed(
        fitter, Regional(cloud.shared[None], whitener, (conditional,)), marginal, path, rng
    )


def _confirmed(
    fitter: _Fitter, regional: Regional, marginal: Marginal | None, path: Path, rng: Rng
) -> Fit | None:
    """Mend what longer paths find: by new quadratics if it lies at another φ, or else by length."""
    problem, effort, fits = fitter.problem, fitter.problem.effort, []
    seen: list[tuple[Array, Array]] = []
    for remaining in range(effort.latent_attempts - 1, -1, -1):
        density = fitter.density(regional, marginal)
        cycled = replace(path, local_steps=int(np.clip(effort.local_angle / path.step_size, 4, 32)))
        if marginal is not None:
            stride = 2.4 / np.sqrt(len(density.shared)) * marginal.draft.main_mode.factor
            cycled = replace(cycled, stride=stride)
        x, shares, estimates = _far_reaching(problem, density, marginal, path, rng)
        seen.append((x[:, density.shared], estimates))
        shared, log_ratios = x[:, density.shared], []
        for _ in range(4):
            x, logp, log_h, _ = refresh(problem, density, cycled, x, rng)
            log_ratios.append(np.nan_to_num(logp - log_h, nan=np.inf))
        # With local moves, a weight holds a chain only if it is high again and again.
        own = np.min(log_ratios, axis=0)
        is_light = (
            not path.steps and np.max(log_ratios) - np.median(log_ratios) < effort.light_weights
        )
        witness = Sample(
            shared,
            (np.max(log_ratios, axis=0) if is_light else own) + density.log_marginal(shared),
            shares,
        )
        fit = assemble(
            problem,
            density,
            marginal and marginal.hedged(),
            POINT if is_light else cycled,
            rng,
            witness,
        )
        if fit is None:
            break
        if not is_light:
            # Uneven weights mean stays that are longer than forecast, so draws are then thinned.
            fit = replace(
                fit, path=replace(cycled, cycles=min(int(fit.plan.mismatch / 0.8), 3) or 1)
            )
        fits.append(fit)
        if min(fit.plan.unreached_mass for fit in fits) > 0.5 ** len(fits):
            break
        if (fit.is_good and fit.plan.mismatch < effort.good_mismatch) or not remaining:
            break
        excess = shares * np.exp(np.minimum(own - fit.plan.log_c, 2)) ** 2
        # The place with most excess around it, as excess may lie in two opposite tails.
        z = shared @ regional.whitener
        near = (
            np.exp(-scipy.spatial.distance.cdist(z, z, "sqeuclidean") / (1 + z.shape[1])) * excess
        )
        around = near[near.sum(axis=1).argmax()]
        stray = around @ shared / around.sum()
        if marginal is not None and regional.distances(stray[None]).min() > 1:
            cloud = fitter.cloud(regional, stray, len(fitter.draws))
            other = fitter.conditional(fitter.settle(cloud, most=6)[1])
            spread = marginal.draft.main_mode.factor
            regional = regional.joined_by(
                stray, _with_span(regional.rebased(other), stray, spread, rng)
            )
            _log.debug("latent: new quadratics at %s", stray)
        if marginal is not None:
            shared, estimates = map(np.concatenate, zip(*seen, strict=True))
            marginal = marginal.refitted(fitter.marginal(regional), shared, estimates, rng)
        if len(fits) > 1 or len(regional.parts) == 1:
            path = Path(min(2 * path.steps + 3, effort.latent_path.steps), path.step_size)
    return min(fits, key=lambda fit: fit.rank, default=None)


def _far_reaching(
    problem: Problem, density: Conditioned, marginal: Marginal | None, path: Path, rng: Rng
) -> tuple[Array, Array, Array]:
    """Return a weighted sample of π from much longer paths, and their estimates of log π(φ).

    Their φ go far into its tails, where the Gaussian for θ may fail and every trial weigh little.
    """
    problem.announce("confirming")
    count, source = problem.effort.witness_paths, None
    if marginal is not None:
        source = Mixture.of([(1, marginal.widened()), (1, marginal.fit.density)])
    longer = Path(2 * path.steps + 8, path.step_size)
    density = replace(density, marginal=source)
    x, log_h = propose(problem, density, longer, rng, count)
    log_ratios = np.fmax(problem.log_density(x) - log_h, -1e300)
    rows = normalise(log_ratios) > 1e-3 / count
    estimates = log_ratios + density.log_marginal(x[:, density.shared])
    return x[rows], normalise(log_ratios[rows]), estimates[rows]


def _diagonalised(conditional: LatentGaussian) -> Layout:
    """Return the basis in which any weighted sum of the span's two matrices is diagonal."""
    layout, typical = conditional.layout, conditional.typical_entries
    other = conditional.span[np.abs(conditional.span @ typical).argmin()]
    vectors = scipy.linalg.eigh(*(layout.sparsity.matrix(m).toarray() for m in (other, typical)))[1]
    index, rotation = np.arange(len(vectors)), layout.basis @ (conditional.scale[:, None] * vectors)
    return Layout(
        Sparsity(index, index, 0 * index), index, layout.previous, len(index), 0, rotation
    )


def _centred(fitter: _Fitter, x: Array, rng: Rng) -> tuple[LatentGaussian, _Cloud, Array]:
    """Fit θ's Gaussian and climb in φ by turns; also return a root of φ's covariance there."""
    problem, shared = fitter.problem, fitter.split.shared
    conditional, cloud, _ = fitter.settle(fitter.tight_cloud(x))
    frame = np.diag(0.3 * np.minimum(problem.reference.scale[shared], 1))
    for _ in range(12 if len(shared) else 0):
        conditional = _with_span(conditional, cloud.shared, frame, rng)
        marginal = fitter.marginal(conditional)
        start = marginal.log_density(cloud.shared[None])
        peak = climb(marginal, cloud.shared[None], start, frame)
        frame = peak.frame[0] if peak.regular[0] else frame
        _log.debug("latent: climbed %.1f, span %d", peak.logp[0] - start[0], len(conditional.span))
        step = peak.x[0] - cloud.shared
        conditional, cloud, bound = fitter.settle(fitter.cloud(conditional, peak.x[0], fitter.few))
        # Fixed quadratics hold φ back, so along a ridge the step is doubled while that gains.
        while not fitter.is_exact and peak.logp[0] > start[0] + 0.05:
            guess = fitter.cloud(conditional, cloud.shared + step, fitter.few)
            if (
                not fitter.bound(guess) > bound - 50
                or not (further := fitter.settle(guess, 10))[2] > bound
            ):
                break
            (conditional, cloud, bound), step = further, 2 * step
        if fitter.is_exact or not peak.logp[0] > start[0] + 0.1:
            break
    if not fitter.is_exact:
        cloud = fitter.settle(fitter.cloud(conditional, cloud.shared, len(fitter.draws)), most=4)[1]
        conditional = fitter.conditional(cloud)
    return conditional, cloud, frame


def _is_trusted(fitter: _Fitter, conditional: LatentGaussian, cloud: _Cloud, rng: Rng) -> bool:
    """Say whether θ given φ is log-concave, or at least shows no other mode to dispersed starts."""
    reference, split = fitter.problem.reference, fitter.split
    found = cloud._replace(offsets=cloud.offsets[: fitter.few])
    level, centre = fitter.bound(found), reference.centre[split.latent]
    scatter = np.minimum(reference.scale[split.latent], 2) * rng.uniform(
        -1, 1, (RESTARTS, len(centre))
    )
    starts = np.vstack([2 * centre - cloud.mean, centre + scatter])
    if _is_log_concave(
        fitter, cloud.shared, np.vstack([starts, found.points, cloud.mean + scatter])
    ):
        return True
    # With no φ a funnel would hide in θ, and few coordinates are safer with the general families.
    if not len(split.shared) or fitter.problem.size <= fitter.problem.effort.small_size:
        return False
    for mean in starts:
        start = found._replace(mean=mean)
        if np.isfinite(fitter.bound(start)):
            _, other, bound = fitter.settle(start)
            offset = other.mean - cloud.mean
            distances = (
                conditional.typical.whiten(offset[None])[0],
                offset / cloud.offsets.std(axis=0),
            )
            moved = max(np.sum(np.abs(distance) > 6) for distance in distances)
            _log.debug("latent: a restart moves %d coordinates, %.1f higher", moved, bound - level)
            # Each coordinate may have a second mode of its own.
            if moved and bound > level - 8 * moved:
                return False
    return True


def _is_log_concave(fitter: _Fitter, shared: Array, latent: Array) -> bool:
    """Say whether each score depends on its own predictor alone, and falls with it at these θ."""
    if len(fitter.site_sparsity.seeds) > 1:
        return False
    shared = np.tile(shared, (len(latent), 1))
    u = np.sort(fitter.split.predictors(shared, latent), axis=0)
    scores = fitter.split.scores(shared, u)
    return not (np.diff(scores, axis=0) > 1e-6 * np.abs(scores).max(axis=0)).any()


def _with_span(
    conditional: LatentGaussian, shared: Array, frame: Array, rng: Rng
) -> LatentGaussian:
    """Collect Q at random φ until new ones lie in the span of the old; give up if it stays open."""
    size, entries = len(conditional.scale), len(conditional.ridge)
    colours, span = len(conditional.layout.sparsity.seeds), np.empty((0, entries))
    most, closed = min(MAX_SPAN, SPAN_FLOATS // entries, size * colours // 6), 0
    if colours <= 3 or not len(shared):
        return conditional
    while closed < 3 + len(span) // 10:
        if len(span) > most:
            return conditional
        points = shared + rng.standard_normal((3, len(shared))) @ frame.T
        for matrix in np.nan_to_num(conditional.measured(points)[0], posinf=0, neginf=0):
            rest = matrix - (span @ matrix) @ span
            rest -= (span @ rest) @ span
            is_new = np.linalg.norm(rest) > SPAN_TOLERANCE / 30 * np.linalg.norm(matrix)
            span = np.vstack([span, rest / np.linalg.norm(rest)]) if is_new else span
            closed = 0 if is_new else closed + 1
    for probes in range(1 + 2 * len(span) // size, colours // 2 + 1 if len(span) else 0):
        spanned = replace(conditional, span=span, probes=rng.standard_normal((probes, size)))
        if np.linalg.svd(spanned.responses, compute_uv=False).min() > 1e-3:
            return spanned
    return conditional
