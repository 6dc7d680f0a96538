"""Fitting a latent Gaussian's quadratics to the typical set, and not at the mode.

They take the mean gradient and the mean Hessian of their terms under the Gaussian itself, which is
the variational fixed point of Opper and Archambeau (2009).
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

from pymc_rdim.densities.conditioned import Conditioned
from pymc_rdim.exact.frames import Frame
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.reductions.latent.density import (
    SPAN_TOLERANCE,
    LatentGaussian,
    Regional,
    Sites,
    Split,
)
from pymc_rdim.reductions.latent.precision import (
    Layout,
    Sparsity,
    differences,
    factorisation_seconds,
)
from pymc_rdim.reductions.latent.sparsity import coloured, find_pattern, lay_out
from pymc_rdim.reductions.marginal import (
    Marginal,
    marginal_problem,
)

_log = logging.getLogger(__name__)

DIFFERENCE = 0.4  # Standard deviations in a difference; wide enough to see a kink.
MAX_SPAN, SPAN_FLOATS = 200, 2**23

Latent = LatentGaussian | Regional


class Cloud(NamedTuple):
    """A Gaussian for θ at one φ, held as fixed standard draws and their images."""

    shared: Array
    mean: Array
    offsets: Array
    diagonal: Array

    def towards(self, other: "Cloud", share: float) -> "Cloud":
        """Blend two. Their factors are triangular alike, so the diagonals blend too."""
        return Cloud(*(a + share * (b - a) for a, b in zip(self, other, strict=True)))

    @property
    def points(self) -> Array:
        """The draws, in antithetic pairs."""
        return np.vstack([self.mean + self.offsets, self.mean - self.offsets])


@dataclass(frozen=True, eq=False)
class Fitter:
    """What stays the same while a conditional is fitted."""

    problem: Problem
    split: Split
    layout: Layout
    site_sparsity: Sparsity
    draws: Array

    @property
    def few(self) -> int:
        """How many of the antithetic pairs stand behind a mean while searching."""
        return len(self.draws) // 6

    def density(self, conditional: Latent, marginal: Marginal | None = None) -> Conditioned:
        """Return the envelope with these factors."""
        of_shared = marginal.fit.density if marginal else None
        return Conditioned(self.split.shared, self.split.latent, of_shared, conditional)

    def log_density(self, shared: Array, latent: Array) -> Array:
        """Return log π for rows of θ."""
        x = np.empty((len(latent), self.problem.size))
        x[:, self.split.shared], x[:, self.split.latent] = shared, latent
        return self.problem.log_density(x)

    def bound(self, cloud: Cloud) -> float:
        """Return the variational lower bound on log π(φ), up to a constant."""
        return self.log_density(cloud.shared, cloud.points).mean() + np.log(cloud.diagonal).sum()

    def cloud(self, conditional: Latent, shared: Array, pairs: int) -> Cloud:
        """Return a conditional's Gaussian at one φ."""
        frame = conditional.frames(shared[None])
        diagonal = frame.diagonal[0] * conditional.scale
        return Cloud(shared, frame.mean[0], frame.stretch(self.draws[:pairs]), diagonal)

    def sites(self, cloud: Cloud) -> Sites:
        """Return the quadratics with the terms' mean gradient and Hessian over the cloud."""
        sparsity, points = self.site_sparsity, cloud.points
        shared = np.tile(cloud.shared, (len(points), 1))
        if self.split.is_gaussian:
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

    def conditional(self, cloud: Cloud) -> LatentGaussian:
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

    def settle(self, cloud: Cloud, most: int = 60) -> tuple[LatentGaussian, Cloud, float]:
        """Take damped Newton steps at one φ, in the mean and the spread together."""
        bound = self.bound(cloud)
        for _ in range(most):
            conditional = self.conditional(cloud)
            aim = self._typical_cloud(conditional, cloud)
            if self.split.is_gaussian:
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

    def _typical_cloud(self, conditional: LatentGaussian, like: Cloud) -> Cloud:
        frame = conditional.typical
        offsets = frame.stretch(self.draws[: len(like.offsets)])
        return Cloud(like.shared, frame.mean[0], offsets, frame.diagonal[0] * conditional.scale)

    def tight_cloud(self, x: Array) -> Cloud:
        """Return a cloud so small that the first step is Newton's own."""
        scale = 1e-3 * np.minimum(self.problem.reference.scale, 1)[self.split.latent]
        diagonal = scale[self.layout.order]
        offsets = self.layout.offsets(self.draws[: self.few] * diagonal)
        return Cloud(x[self.split.shared], x[self.split.latent], offsets, diagonal)

    def marginal(self, conditional: Latent) -> Problem:
        """Return the problem of φ: exact if the model is Gaussian given φ, or else a bound."""
        density, pair = self.density(conditional), self.draws[:1]

        def of_block(shared: Array) -> Array:
            frame: Frame = conditional.frames(shared)
            offset = 0 if self.split.is_gaussian else frame.stretch(np.tile(pair, (len(shared), 1)))
            sides = [1] if self.split.is_gaussian else [1, -1]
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


def prepare(problem: Problem, split: Split, x: Array, rng: Rng) -> Fitter | None:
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
    if layout is None or (
        len(split.shared) and seconds(layout) > problem.effort.factorisation_seconds
    ):
        return None
    _log.debug(
        "latent: %d shared, %d predictors in %d colours; band %d x %d of %d, in %d colours",
        *(len(split.shared), len(anchor), len(site_sparsity.seeds), layout.band, layout.bandwidth),
        *(len(latent), len(layout.sparsity.seeds)),
    )
    draws = rng.standard_normal((problem.effort.site_pairs.at(problem.cost), len(latent)))
    return Fitter(problem, split, layout, site_sparsity, draws)


def diagonalised(conditional: LatentGaussian) -> Layout:
    """Return the basis in which any weighted sum of the span's two matrices is diagonal."""
    layout, typical = conditional.layout, conditional.typical_entries
    other = conditional.span[np.abs(conditional.span @ typical).argmin()]
    vectors = scipy.linalg.eigh(*(layout.sparsity.matrix(m).toarray() for m in (other, typical)))[1]
    index, rotation = np.arange(len(vectors)), layout.basis @ (conditional.scale[:, None] * vectors)
    return Layout(
        Sparsity(index, index, 0 * index), index, layout.previous, len(index), 0, rotation
    )


def with_span(conditional: LatentGaussian, shared: Array, frame: Array, rng: Rng) -> LatentGaussian:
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
