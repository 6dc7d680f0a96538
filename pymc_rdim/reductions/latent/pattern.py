"""Where the quadratics and Q(φ) are nonzero, over the whole range of φ.

The pattern is read at one φ. At others it is tested: the entries that it names must give Q's
product with a random vector. Where they do not, that φ's pattern is added.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.target.structure import Split
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.reductions.latent.density import STEP, Sites
from pymc_rdim.reductions.latent.precision import (
    Layout,
    Sparsity,
    differences,
    factorisation_seconds,
)
from pymc_rdim.reductions.latent.sparsity import coloured, find_pattern, lay_out

_log = logging.getLogger(__name__)

SITE_STEP = 0.05  # In a predictor, to see which scores change with it.
SPARSE_SHARE = 0.1  # A factor this much smaller than a dense one needs no other coordinates.
MOST_SECONDS = 0.015  # Past this for one factorisation, Hamiltonian moves are quicker.
TOLERANCE = 1e-4  # Of a product, against the size of its terms.
ROUNDING = 100  # Errors in the slopes, which may dwarf the product.


@dataclass(frozen=True, eq=False)
class Curvature:
    """A split's Q(φ), with generic quadratics in place of the terms that are not Gaussian."""

    posterior: Posterior
    split: Split
    latent: Array
    site_sparsity: Sparsity
    scores: Callable[[Array], Array]

    @classmethod
    def at(cls, posterior: Posterior, split: Split, x: Array, rng: Rng) -> "Curvature | None":
        """Find the sparsity of the quadratics at a point; None if they have too many entries."""
        phi, latent = x[None, split.hyperparameters], x[split.latent]
        (anchor,) = split.predictors(phi, latent[None])
        sparsity = Sparsity(*[np.empty(0, int)] * 3)
        if len(anchor):
            pattern = find_pattern(
                lambda u: split.scores(phi.repeat(len(u), axis=0), u),
                anchor,
                np.full(len(anchor), SITE_STEP),
                posterior.space.resolution,
                rng,
            )
            if pattern is None:
                return None
            sparsity = coloured(pattern)
        generic = Sites(anchor, anchor, sparsity.matrix(rng.uniform(1, 2, len(sparsity.rows))))
        return cls(posterior, split, latent, sparsity, partial(generic.gradient, anchor, 1.0))

    def layout(self, phis: Array, rng: Rng) -> Layout | None:
        """Return the cheapest layout that holds at all these φ, or None if none is affordable."""
        size, previous = len(self.latent), self.split.previous
        layouts, plain = [], np.full(size, -1)
        for sums in [previous, plain] if (previous >= 0).any() else [plain]:
            if (layout := self._layout_in(sums, phis, rng)) is not None:
                layouts.append(layout)
                if layout.floats < SPARSE_SHARE * size**2:
                    break

        if (best := min(layouts, key=_seconds, default=None)) is None:
            return None
        _log.debug("latent: band %d x %d of %d", best.band, best.bandwidth, size)
        return best

    def holds(self, layout: Layout, phi: Array, rng: Rng, scale: Array | float = 1.0) -> bool:
        """Say whether Q keeps within a layout's pattern at this φ, if it is finite there."""
        sparsity, size = layout.sparsity, len(self.latent)
        if len(sparsity.rows) == size * (size + 1) // 2:
            return True
        probe = rng.standard_normal(size)
        vectors = np.vstack([np.zeros(size), probe, sparsity.seeds]) * STEP * scale
        slopes = layout.pulled(self._slopes(phi, layout.offsets(vectors))) * scale
        products = (slopes[0] - slopes[1:]) / STEP
        matrix = sparsity.matrix(sparsity.read(products[1:]))
        allowed = TOLERANCE * (abs(matrix) @ np.abs(probe))
        allowed += ROUNDING * self.posterior.space.resolution * np.abs(slopes).max()
        return not (np.abs(matrix @ probe - products[0]) > allowed).any()

    def _slopes(self, phi: Array, offsets: Array) -> Array:
        return self.split.slopes(
            np.tile(phi, (len(offsets), 1)), self.latent + offsets, self.scores
        )

    def _layout_in(self, previous: Array, phis: Array, rng: Rng) -> Layout | None:
        """Lay Q out in the coordinates that these running sums give."""
        space, basis, size = self.posterior.space, differences(previous), len(self.latent)
        owners = space.spread(np.arange(len(space.names)))[self.split.latent]
        pattern = layout = None

        def slopes(phi: Array, y: Array) -> Array:
            return self._slopes(phi, y @ basis.T) @ basis

        for phi in phis:
            if layout is not None and self.holds(layout, phi, rng):
                continue
            more = find_pattern(
                partial(slopes, phi), np.zeros(size), np.ones(size), space.resolution, rng
            )
            if more is None:
                return None
            pattern = more if pattern is None else pattern + more
            layout = lay_out(pattern, owners, previous)
            if len(phi) and _seconds(layout) > MOST_SECONDS:
                return None
        return layout


def _seconds(layout: Layout) -> float:
    return factorisation_seconds(len(layout.order), layout.band, layout.bandwidth)
