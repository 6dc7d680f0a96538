"""Fitting a latent Gaussian's quadratics to the typical set, and not at the mode.

They take the mean gradient and the mean Hessian of their terms under the Gaussian q = N(m, Q⁻¹)
itself. At the fixed point, which maximises the bound E log π + entropy,

    E ∇ log π = 0   and   Q = −E ∇² log π,   with the means under q

(Opper and Archambeau, 2009). The means are over one fixed set of antithetic draws.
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
from pymc_rdim.reductions.latent.density import SPAN_TOLERANCE, LatentGaussian, Regional, Sites
from pymc_rdim.reductions.latent.precision import Layout, Sparsity
from pymc_rdim.reductions.marginal import marginal_posterior

DIFFERENCE = 0.4  # Standard deviations in a difference; wide enough to see a kink.
LEAST_DIFFERENCE = 1e-6, 1e-12  # Relative and absolute, for a predictor that does not vary.
SEARCH_THINNING = 6  # While searching, one pair of draws in so many is precise enough.
TIGHT = 1e-3  # Of the prior's scale: a first cloud that sees only the curvature at its centre.
ENTRY_SECONDS = 2e-8  # In a product, for each coordinate and each entry of the quadratics.
MARGINAL_BATCHES = 5  # About so many calls to the model stand behind one to the marginal.

# Newton's steps. A precision that is not definite has a ridge added, as in Marquardt (1963): twice
# the least of these that makes it so, in units in which its diagonal is one.
RIDGES, LEAST_DIAGONAL = 2 * np.r_[0, np.logspace(-4, 4, 17)], 1e-8
MOST_STEPS, BACKTRACKING = 60, 0.3 ** np.arange(12)
SETTLED = 0.1  # Nats. A smaller change in the bound hardly alters the weights.

# The span of the Q(φ). It must be small beside the colours' products that it replaces.
MAX_SPAN, SPAN_FLOATS, LEAST_SAVING, FEW_COLOURS = 200, 2**23, 6, 3
# It is closed after a batch of Q(φ) in a row lie in it, and one more for every few of its matrices.
SPAN_BATCH, MATRICES_PER_CHECK = 3, 10
NEW_MATRIX = SPAN_TOLERANCE / 30  # Stricter than a trial's test, so that few trials fail that.
LEAST_RESPONSE = 1e-3  # The probes must tell all the matrices apart by this singular value.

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
        return len(self.draws) // SEARCH_THINNING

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
        relative, absolute = LEAST_DIFFERENCE
        step = np.maximum(DIFFERENCE * u.std(axis=0), relative * np.abs(anchor) + absolute)
        # The differences are one-sided, but to either side in turn, so their mean is central.
        signs = np.where(np.arange(len(u)) % 2 == 1, 1.0, -1.0)[:, None]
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
        undamped, sparsity = self._undamped(cloud), self.layout.sparsity
        identity = np.where(sparsity.rows == sparsity.columns, 1.0, 0.0)
        for ridge in RIDGES:
            damped = replace(undamped, ridge=ridge * identity)
            if not damped.typical.failed[0]:
                return replace(damped, ridge=2 * ridge * identity) if ridge > 0 else damped
        raise np.linalg.LinAlgError("no damping makes the precision positive definite")

    def _undamped(self, cloud: Cloud) -> LatentGaussian:
        """Measure Q at the cloud's φ, and choose units in which its diagonal is one."""
        sparsity, nothing = self.layout.sparsity, np.empty((0, 0))
        entry_count = self.posterior.size + len(self.site_sparsity.rows)
        unmeasured = LatentGaussian(
            self.layout,
            self.sites(cloud),
            cloud.mean,
            cloud.diagonal,
            typical_entries=nothing,
            typical_slope=nothing,
            ridge=nothing,
            span=nothing,
            probes=nothing,
            slope_cost=self.posterior.gradient_cost + ENTRY_SECONDS * entry_count,
            model=self.split,
        )
        (entries,), (slope,) = unmeasured.measured(cloud.phi[None])
        unit = np.abs(sparsity.matrix(entries).diagonal()).clip(LEAST_DIAGONAL) ** -0.5
        return replace(
            unmeasured,
            scale=unmeasured.scale * unit,
            typical_entries=entries * unit[sparsity.rows] * unit[sparsity.columns],
            typical_slope=slope * unit,
        )

    def settle(self, cloud: Cloud, most: int = MOST_STEPS) -> tuple[LatentGaussian, Cloud, float]:
        """Take damped Newton steps at one φ, in the mean and the spread together."""
        bound = self.bound(cloud)
        for _ in range(most):
            conditional = self.conditional(cloud)
            aim = self._typical_cloud(conditional, cloud)
            if self.split.is_gaussian:
                return conditional, aim, self.bound(aim)
            before = bound
            cloud, bound = self._backtracked(cloud, aim, before)
            if not bound > before + SETTLED:
                break
        return conditional, cloud, bound

    def _backtracked(self, cloud: Cloud, aim: Cloud, bound: float) -> tuple[Cloud, float]:
        """Go as far towards the aim as raises the bound, or stay if it hardly changes."""
        for share in BACKTRACKING:
            nearer = cloud.towards(aim, share)
            if (value := self.bound(nearer)) > bound:
                return nearer, value
            if value > bound - SETTLED:
                break
        return cloud, bound

    def _typical_cloud(self, conditional: LatentGaussian, like: Cloud) -> Cloud:
        frame = conditional.typical
        offsets = frame.stretch(self.draws[: len(like.offsets)])
        return Cloud(like.phi, frame.mean[0], offsets, frame.diagonal[0] * conditional.scale)

    def tight_cloud(self, x: Array) -> Cloud:
        """Return a cloud so small that the first step is Newton's own."""
        scale = TIGHT * np.minimum(self.posterior.rough_prior.scale, 1)[self.split.latent]
        diagonal = scale[self.layout.order]
        offsets = self.layout.offsets(self.draws[: self.few] * diagonal)
        return Cloud(x[self.split.hyperparameters], x[self.split.latent], offsets, diagonal)

    def marginal(self, conditional: Latent) -> Posterior:
        """Return the posterior of φ: exact if the model is Gaussian given φ, or else a bound."""
        density, pair = self.density(conditional), self.draws[:1]

        def of_block(phi: Array) -> Array:
            frame: Frame = conditional.frames(phi)
            if self.split.is_gaussian:
                return self.log_density(phi, frame.mean) + frame.log_volume
            offset = frame.stretch(np.tile(pair, (len(phi), 1)))
            values = [self.log_density(phi, frame.mean + side * offset) for side in (1, -1)]
            return np.mean(values, axis=0) + frame.log_volume

        return marginal_posterior(
            self.posterior,
            self.split.hyperparameters,
            lambda phi: np.concatenate([of_block(phi[r]) for r in density.blocks(len(phi))]),
            conditional.cost + 2 * self.posterior.cost,
            batches=MARGINAL_BATCHES,
            centre=lambda phi: density.joined(phi[None], conditional.frames(phi[None]).mean)[0],
        )


def diagonalised(conditional: LatentGaussian) -> Layout:
    """Return the basis in which any weighted sum of the span's two matrices is diagonal."""
    layout, typical = conditional.layout, conditional.typical_entries
    other = conditional.span[np.abs(conditional.span @ typical).argmin()]
    _, vectors = scipy.linalg.eigh(*(layout.sparsity.matrix(m).toarray() for m in (other, typical)))
    index, rotation = np.arange(len(vectors)), layout.basis @ (conditional.scale[:, None] * vectors)
    diagonal = Sparsity(index, index, colours=np.zeros_like(index))
    return Layout(diagonal, index, layout.previous, len(index), bandwidth=0, rotation=rotation)


def with_span(conditional: LatentGaussian, phi: Array, frame: Array, rng: Rng) -> LatentGaussian:
    """Return the conditional with a span of its Q(φ) and probes for it, if those save products."""
    size, colours = len(conditional.scale), len(conditional.layout.sparsity.seeds)
    if colours <= FEW_COLOURS or not len(phi):
        return conditional
    most = min(MAX_SPAN, SPAN_FLOATS // len(conditional.ridge), size * colours // LEAST_SAVING)
    span = _closed_span(conditional, phi, frame, most, rng)
    if span is None or not len(span):
        return conditional
    # From twice as many equations as weights, up to half as many products as colours.
    for probes in range(1 + 2 * len(span) // size, colours // 2 + 1):
        spanned = replace(conditional, span=span, probes=rng.standard_normal((probes, size)))
        if np.linalg.svd(spanned.responses, compute_uv=False).min() > LEAST_RESPONSE:
            return spanned
    return conditional


def _closed_span(
    conditional: LatentGaussian, phi: Array, frame: Array, most: int, rng: Rng
) -> Array | None:
    """Collect Q at random φ until new ones lie in the span of the old; None if it stays open."""
    span, in_a_row = np.empty((0, len(conditional.ridge))), 0
    while in_a_row < SPAN_BATCH + len(span) // MATRICES_PER_CHECK:
        if len(span) > most:
            return None
        points = phi + rng.standard_normal((SPAN_BATCH, len(phi))) @ frame.T
        for matrix in np.nan_to_num(conditional.measured(points)[0], posinf=0, neginf=0):
            # Gram-Schmidt, twice over to remove its rounding.
            rest = matrix - (span @ matrix) @ span
            rest -= (span @ rest) @ span
            if np.linalg.norm(rest) > NEW_MATRIX * np.linalg.norm(matrix):
                span, in_a_row = np.vstack([span, rest / np.linalg.norm(rest)]), 0
            else:
                in_a_row += 1
    return span
