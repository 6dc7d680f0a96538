"""N(θ; m(φ), Q(φ)⁻¹): the exact conditional of a model whose non-Gaussian terms are made quadratic.

Those terms see θ only through *predictors* u, which are linear in θ given φ. Each is replaced by a
quadratic in u that is the same for all φ, as in Durbin and Koopman (1997). Everything else is the
model's own, so Q follows φ exactly into a funnel's neck, centred or not.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import scipy

from pymc_rdim.densities.conditioned import BLOCK_FLOATS, Gaussian
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.target.structure import Split
from pymc_rdim.numerics import Array
from pymc_rdim.reductions.latent.precision import Factors, Layout, factorisation_seconds
from pymc_rdim.storage import stored

# Slopes are linear in θ, so a long step is as exact as a short one, and rounds less.
STEP = 32.0
# A Q(φ) whose products the span misses by a larger share is measured in full.
SPAN_TOLERANCE = 1e-6
PSEUDOINVERSE_CUTOFF = 1e-12
VECTORS_HELD = 4  # About so many arrays of θ's size are in memory at once, for each row.
# For each float of the factor and each coordinate in a solve, and for each entry of the span.
FLOAT_SECONDS, COORDINATE_SECONDS, SPAN_SECONDS = 2e-9, 3e-8, 1e-10
FIXED_SPEEDUP = 8  # With no hyperparameters, one factor solves for all rows together.


@stored("Sites")
@dataclass(frozen=True, eq=False)
class Sites:
    """A quadratic in u, by its gradient ``score`` at ``anchor`` and minus its Hessian.

    Attributes
    ----------
    reach, ends, blocks : array, optional
        Where the terms involve φ as well, the quadratic follows their gradient at anchor ± reach,
        which was ``ends`` when it was fitted. Its curvature changes by one factor in each block of
        u, which keeps the Q(φ) in a small span.
    """

    anchor: Array
    score: Array
    curvature: "scipy.sparse.csr_array"
    reach: Array | None = None
    ends: Array | None = None
    blocks: Array | None = None

    def at(self, model: Split, phi: Array) -> tuple[Array, Array]:
        """Return the score for each row of φ, and the root of its curvature's factor."""
        if self.reach is None or self.ends is None or self.blocks is None:
            return np.broadcast_to(self.score, (len(phi), len(self.score))), np.ones((len(phi), 1))
        below, above = (
            model.scores(phi, np.tile(self.anchor + side * self.reach, (len(phi), 1)))
            for side in (-1, 1)
        )
        starts = np.flatnonzero(np.diff(self.blocks, prepend=-1))
        new, old = (
            np.add.reduceat(self.reach * drop, starts, axis=-1)
            for drop in (below - above, self.ends[0] - self.ends[1])
        )
        factor = np.where((old > 0) & (new > 0), new / old, 1.0)
        score = self.score + (below + above - self.ends.sum(axis=0)) / 2
        return score, np.sqrt(factor)[:, self.blocks]

    def gradient(self, score: Array, root: Array | float, predictors: Array) -> Array:
        """Return the gradient at each row of u, given `at` for its φ."""
        return score - root * (self.curvature @ (root * (predictors - self.anchor)).T).T


@stored("LatentGaussian", model=None)
@dataclass(frozen=True, eq=False)
class LatentGaussian(Gaussian):
    """The conditional, in units of ``scale`` around ``centre``.

    Attributes
    ----------
    typical_entries, typical_slope : array
        Q and the slope at a typical φ. They serve wherever Q(φ) is not positive definite.
    ridge : array
        Added to the entries.
    span : array of shape (matrix, entry)
        Most models' Q(φ) is a weighted sum of a few matrices. Its products with the ``probes`` then
        give the weights, in place of one product for each colour.
    slope_cost : float
        A rough count of seconds for one product.
    """

    layout: Layout
    sites: Sites
    centre: Array
    scale: Array
    typical_entries: Array
    typical_slope: Array
    ridge: Array
    span: Array
    probes: Array
    slope_cost: float
    model: Split | None = None

    reads_model = True

    @property
    def cost(self) -> float:
        """A rough count of seconds for one row."""
        layout, size = self.layout, len(self.scale)
        solving = FLOAT_SECONDS * layout.floats + COORDINATE_SECONDS * size
        if self._is_fixed:
            return solving / FIXED_SPEEDUP
        vectors = self.probes if len(self.span) else layout.sparsity.seeds
        products = len(vectors) + (1 if self.sites.reach is None else 2)
        factorising = factorisation_seconds(size, layout.band, layout.bandwidth)
        return products * self.slope_cost + SPAN_SECONDS * self.span.size + factorising + solving

    @property
    def floats(self) -> int:
        """The memory that one row takes."""
        factor = 0 if self._is_fixed else self.layout.floats
        return VECTORS_HELD * len(self.scale) + 2 * len(self.sites.anchor) + factor

    @property
    def _is_fixed(self) -> bool:
        return self.model is not None and not len(self.model.hyperparameters)

    @property
    def lacks_model(self) -> bool:
        """Whether it has yet to be `bound`."""
        return self.model is None

    def bound(self, posterior: Posterior, hyperparameters: Array) -> "LatentGaussian":
        """Return it with the model's split."""
        assert posterior.structure is not None
        return replace(self, model=posterior.structure.split_at(hyperparameters))

    def _products(self, phi: Array, vectors: Array) -> tuple[Array, Array]:
        """Return the slope at the centre, and Q times each vector, for each row of φ."""
        assert self.model is not None
        layout, count = self.layout, len(vectors) + 1
        steps = layout.offsets(STEP * self.scale * vectors)
        points = self.centre + np.vstack([np.zeros_like(self.centre), steps])
        rows, slopes = np.arange(len(phi) * count), []
        score, root = self.sites.at(self.model, phi)
        step = max(1, BLOCK_FLOATS // VECTORS_HELD // (len(self.scale) + len(self.sites.anchor)))
        for part in np.split(rows, rows[step::step]):
            row, point = np.divmod(part, count)
            scores = partial(self.sites.gradient, score[row], root[row])
            found = self.model.slopes(phi[row], points[point], scores)
            slopes.append(layout.pulled(found) * self.scale)
        stacked = np.concatenate(slopes).reshape(len(phi), count, -1)
        return stacked[:, 0], (stacked[:, :1] - stacked[:, 1:]) / STEP

    def measured(self, phi: Array) -> tuple[Array, Array]:
        """Return Q's entries and the slope for rows of φ, by one product for each colour."""
        sparsity = self.layout.sparsity
        slopes, products = self._products(phi, sparsity.seeds)
        return sparsity.read(products), slopes

    @cached_property
    def responses(self) -> Array:
        """What each matrix of the span gives for the probes."""
        matrices = map(self.layout.sparsity.matrix, self.span)
        return np.array([(self.probes @ matrix).ravel() for matrix in matrices])

    @cached_property
    def _solver(self) -> Array:
        return np.linalg.pinv(self.responses, PSEUDOINVERSE_CUTOFF)

    def precisions(self, phi: Array) -> tuple[Array, Array]:
        """Return Q's entries and the slope for rows of φ."""
        if not len(self.span):
            return self.measured(phi)
        slopes, products = self._products(phi, self.probes)
        products = products.reshape(len(phi), -1)
        weights = products @ self._solver
        error = np.linalg.norm(weights @ self.responses - products, axis=1)
        entries = weights @ self.span
        outside = error > SPAN_TOLERANCE * np.linalg.norm(products, axis=1)
        if outside.any():
            entries[outside] = self.measured(phi[outside])[0]
        return entries, slopes

    def _factors(self, entries: Array, slopes: Array) -> Factors:
        return Factors(self.layout, self.centre, self.scale, entries + self.ridge, slopes)

    @cached_property
    def typical(self) -> Factors:
        """The frame at a typical φ."""
        return self._factors(self.typical_entries[None], self.typical_slope[None])

    def frames(self, phi: Array) -> Factors:
        """Return the frames for rows of φ."""
        return self.factorised(*self.precisions(phi)) if phi.shape[1] else self.typical

    def factorised(self, entries: Array, slopes: Array) -> Factors:
        """Return the frames for these precisions, or the typical one where that fails."""
        factors = self._factors(entries, slopes)
        if factors.failed.any():
            entries[factors.failed] = self.typical_entries
            slopes[factors.failed] = self.typical_slope
            return self._factors(entries, slopes)
        return factors


@stored("Regional")
@dataclass(frozen=True, eq=False)
class Regional(Gaussian):
    """Conditionals in the same units, each of which serves the φ that are nearest to its anchor."""

    anchors: Array
    whitener: Array
    parts: tuple[LatentGaussian, ...]

    reads_model = True

    @property
    def cost(self) -> float:
        """A rough count of seconds for one row."""
        return self.parts[0].cost

    @property
    def floats(self) -> int:
        """The memory that one row takes."""
        return self.parts[0].floats

    @property
    def scale(self) -> Array:
        """The units."""
        return self.parts[0].scale

    @property
    def lacks_model(self) -> bool:
        """Whether it has yet to be `bound`."""
        return self.parts[0].lacks_model

    def bound(self, posterior: Posterior, hyperparameters: Array) -> "Regional":
        """Return it with one split of the model for all its parts."""
        model = self.parts[0].bound(posterior, hyperparameters).model
        return replace(self, parts=tuple(replace(part, model=model) for part in self.parts))

    def distances(self, phi: Array) -> Array:
        """Return the distance of each row of φ from each anchor, in standard deviations."""
        return np.linalg.norm((phi[:, None] - self.anchors) @ self.whitener, axis=2)

    def rebased(self, other: LatentGaussian) -> LatentGaussian:
        """Return a conditional with another's quadratics, in these units."""
        return replace(self.parts[0], sites=other.sites, span=np.empty((0, 0)))

    def joined_by(self, anchor: Array, part: LatentGaussian) -> "Regional":
        """Return these conditionals and one more."""
        return Regional(np.vstack([self.anchors, anchor]), self.whitener, (*self.parts, part))

    def frames(self, phi: Array) -> Factors:
        """Return the frames for rows of φ."""
        first = self.parts[0]
        if len(self.parts) == 1:
            return first.frames(phi)
        labels = np.nan_to_num(self.distances(phi)).argmin(axis=1)
        entries, slopes = (np.empty((len(phi), len(v))) for v in (first.ridge, first.scale))
        for label in np.unique(labels):
            rows = labels == label
            entries[rows], slopes[rows] = self.parts[label].precisions(phi[rows])
        return first.factorised(entries, slopes)
