"""Fitting a latent Gaussian's quadratics to the typical set, and not at the mode.

They take the mean gradient and the mean Hessian of their terms under the Gaussian itself, which is
the variational fixed point of Opper and Archambeau (2009).
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy

from pymc_rdim.densities.conditioned import Conditioned
from pymc_rdim.exact.frames import Frame
from pymc_rdim.exact.proposals import Density
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.target.structure import Split
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.reductions.latent.density import (
    SPAN_TOLERANCE,
    LatentGaussian,
    Regional,
    Sites,
)
from pymc_rdim.reductions.latent.precision import (
    Layout,
    Sparsity,
)
from pymc_rdim.reductions.marginal import marginal_posterior

DIFFERENCE = 0.4  # Standard deviations in a difference; wide enough to see a kink.
MAX_SPAN, SPAN_FLOATS = 200, 2**23

Latent = LatentGaussian | Regional


class Cloud(NamedTuple):
    """A Gaussian for θ at one φ, held as fixed standard draws and their images."""

    phi: Array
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
class Variational:
    """What stays the same while a conditional is fitted."""

    posterior: Posterior
    split: Split
    layout: Layout
    site_sparsity: Sparsity
    draws: Array

    @property
    def few(self) -> int:
        """How many of the antithetic pairs stand behind a mean while searching."""
        return len(self.draws) // 6

    def density(self, conditional: Latent, marginal: Density | None = None) -> Conditioned:
        """Return the envelope with these factors."""
        return Conditioned(self.split.hyperparameters, self.split.latent, marginal, conditional)

    def log_density(self, phi: Array, latent: Array) -> Array:
        """Return log π for rows of θ."""
        x = np.empty((len(latent), self.posterior.size))
        x[:, self.split.hyperparameters], x[:, self.split.latent] = phi, latent
        return self.posterior.log_density(x)

    def bound(self, cloud: Cloud) -> float:
        """Return the variational lower bound on log π(φ), up to a constant."""
        return self.log_density(cloud.phi, cloud.points).mean() + np.log(cloud.diagonal).sum()

    def cloud(self, conditional: Latent, phi: Array, pairs: int) -> Cloud:
        """Return a conditional's Gaussian at one φ."""
        frame = conditional.frames(phi[None])
        diagonal = frame.diagonal[0] * conditional.scale
        return Cloud(phi, frame.mean[0], frame.stretch(self.draws[:pairs]), diagonal)

    def sites(self, cloud: Cloud) -> Sites:
        """Return the quadratics with the terms' mean gradient and Hessian over the cloud."""
        sparsity, points = self.site_sparsity, cloud.points
        phi = np.tile(cloud.phi, (len(points), 1))
        if self.split.is_gaussian:
            return Sites(np.empty(0), np.empty(0), scipy.sparse.csr_array((0, 0)))
        u = self.split.predictors(phi, points)
        anchor, scores = u.mean(axis=0), self.split.scores(phi, u)
        step = np.maximum(DIFFERENCE * u.std(axis=0), 1e-6 * np.abs(anchor) + 1e-12)
        signs = np.where(np.arange(len(u)) % 2, 1.0, -1.0)[:, None]
        products = [
            np.mean(signs * (scores - self.split.scores(phi, u + signs * step * seed)), axis=0)
            for seed in sparsity.seeds
        ]
        entries = np.nan_to_num(sparsity.read(np.array(products)) / step[sparsity.columns])
        sites = Sites(anchor, scores.mean(axis=0), sparsity.matrix(entries))
        if self.split.blocks is None:
            return sites
        reach = step / DIFFERENCE
        ends = self.split.scores(phi[:2], anchor + np.outer([-1, 1], reach))
        return replace(sites, reach=reach, ends=ends, blocks=self.split.blocks)

    def conditional(self, cloud: Cloud) -> LatentGaussian:
        """Return the conditional whose quadratics match the cloud, damped if it has to be."""
        sparsity, nothing = self.layout.sparsity, np.empty((0, 0))
        cost = self.posterior.gradient_cost + 2e-8 * (
            self.posterior.size + len(self.site_sparsity.rows)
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
        (entries,), (slope,) = rough.measured(cloud.phi[None])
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
        return Cloud(like.phi, frame.mean[0], offsets, frame.diagonal[0] * conditional.scale)

    def tight_cloud(self, x: Array) -> Cloud:
        """Return a cloud so small that the first step is Newton's own."""
        scale = 1e-3 * np.minimum(self.posterior.rough_prior.scale, 1)[self.split.latent]
        diagonal = scale[self.layout.order]
        offsets = self.layout.offsets(self.draws[: self.few] * diagonal)
        return Cloud(x[self.split.hyperparameters], x[self.split.latent], offsets, diagonal)

    def marginal(self, conditional: Latent) -> Posterior:
        """Return the posterior of φ: exact if the model is Gaussian given φ, or else a bound."""
        density, pair = self.density(conditional), self.draws[:1]

        def of_block(phi: Array) -> Array:
            frame: Frame = conditional.frames(phi)
            offset = 0 if self.split.is_gaussian else frame.stretch(np.tile(pair, (len(phi), 1)))
            sides = [1] if self.split.is_gaussian else [1, -1]
            values = [self.log_density(phi, frame.mean + side * offset) for side in sides]
            return np.mean(values, axis=0) + frame.log_volume

        return marginal_posterior(
            self.posterior,
            self.split.hyperparameters,
            lambda phi: np.concatenate([of_block(phi[r]) for r in density.blocks(len(phi))]),
            conditional.cost + 2 * self.posterior.cost,
            batches=5,
        )


def diagonalised(conditional: LatentGaussian) -> Layout:
    """Return the basis in which any weighted sum of the span's two matrices is diagonal."""
    layout, typical = conditional.layout, conditional.typical_entries
    other = conditional.span[np.abs(conditional.span @ typical).argmin()]
    vectors = scipy.linalg.eigh(*(layout.sparsity.matrix(m).toarray() for m in (other, typical)))[1]
    index, rotation = np.arange(len(vectors)), layout.basis @ (conditional.scale[:, None] * vectors)
    return Layout(
        Sparsity(index, index, 0 * index), index, layout.previous, len(index), 0, rotation
    )


def with_span(conditional: LatentGaussian, phi: Array, frame: Array, rng: Rng) -> LatentGaussian:
    """Collect Q at random φ until new ones lie in the span of the old; give up if it stays open."""
    size, entries = len(conditional.scale), len(conditional.ridge)
    colours, span = len(conditional.layout.sparsity.seeds), np.empty((0, entries))
    most, closed = min(MAX_SPAN, SPAN_FLOATS // entries, size * colours // 6), 0
    if colours <= 3 or not len(phi):
        return conditional
    while closed < 3 + len(span) // 10:
        if len(span) > most:
            return conditional
        points = phi + rng.standard_normal((3, len(phi))) @ frame.T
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
