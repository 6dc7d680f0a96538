"""Normal densities given by sparse precisions, factorised as a band with a dense border.

With Q = L Lᵀ, a draw is mean + L⁻ᵀ z (Rue, 2001). For a band B, border C and corner D,

    Q = [[B, Cᵀ], [C, D]],   L = [[L_B, 0], [K, L_S]],   K = C L_B⁻ᵀ,   L_S L_Sᵀ = D − K Kᵀ.

That one shape holds a diagonal, independent blocks, a time series, a spatial field in a good order,
crossed effects and a dense matrix. LAPACK does the work.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from pymc_rdim.numerics import Array
from pymc_rdim.storage import stored

# A model of a factorisation's seconds: for the call; for an operation in the band, where short
# columns add to its width, and in the corner; and for each float that is packed.
CALL_SECONDS, BAND_SECONDS, CORNER_SECONDS, PACKING_SECONDS = 2e-5, 2e-10, 3e-11, 2e-9
COLUMN_OVERHEAD, DIAGONAL_SHARE = 10, 0.1  # A diagonal needs no LAPACK, so costs only this share.
LARGEST = 1e100  # Bands are solved end to end, where one infinity would spread to the other rows.


@stored("Sparsity")
@dataclass(frozen=True, eq=False)
class Sparsity:
    """Where a symmetric matrix is nonzero, and how to read it from a few products.

    Each entry is listed once, in a row where no other column has the colour of its own (Coleman and
    Moré, 1984).
    """

    rows: Array
    columns: Array
    colours: Array

    @cached_property
    def seeds(self) -> Array:
        """One vector for each colour, to multiply the matrix by."""
        return np.arange(self.colours.max(initial=-1) + 1)[:, None] == self.colours

    def read(self, products: Array) -> Array:
        """Return the entries, from products with shape (..., colour, row)."""
        return products[..., self.colours[self.columns], self.rows]

    def matrix(self, entries: Array) -> "scipy.sparse.csr_array":
        """Return the whole matrix."""
        halved = np.where(self.rows == self.columns, entries / 2, entries)
        half = scipy.sparse.csr_array((halved, (self.rows, self.columns)), (len(self.colours),) * 2)
        return half + half.T


@stored("Layout")
@dataclass(frozen=True, eq=False)
class Layout:
    """Coordinates y in which a precision is a band followed by a border.

    Attributes
    ----------
    order : array of int
        The variable's entry that each coordinate stands for.
    previous : array of int
        For each entry, the one before it in a running sum, or −1. The coordinates are those sums,
        in which a non-centred walk or a constraint on a total is sparse.
    rotation : array, optional
        A dense basis, in place of those.
    """

    sparsity: Sparsity
    order: Array
    previous: Array
    band: int
    bandwidth: int
    rotation: Array | None = None

    @cached_property
    def _differences(self) -> "scipy.sparse.csr_array":
        return differences(self.previous)

    @cached_property
    def basis(self) -> Any:
        """The matrix that takes y to the variables."""
        return self._differences[:, self.order] if self.rotation is None else self.rotation

    @cached_property
    def _transposed_basis(self) -> Any:
        return self.basis.T

    @cached_property
    def log_volume(self) -> float:
        """The log of its determinant."""
        return 0.0 if self.rotation is None else float(np.linalg.slogdet(self.rotation)[1])

    def offsets(self, y: Array) -> Array:
        """Return the variables for rows of y."""
        return (self.basis @ y.T).T

    def pulled(self, gradients: Array) -> Array:
        """Return rows of gradients in the variables as gradients in y."""
        return (self._transposed_basis @ gradients.T).T

    def coordinates(self, offsets: Array) -> Array:
        """Undo `offsets`."""
        if self.rotation is not None:
            return np.linalg.solve(self.rotation, offsets.T).T
        if (self.previous >= 0).any():
            offsets = scipy.sparse.linalg.spsolve_triangular(self._differences, offsets.T).T
        return offsets[:, self.order]

    @property
    def floats(self) -> int:
        """The size of one factor."""
        border = len(self.order) - self.band
        return self.band * (self.bandwidth + 1) + border * len(self.order)

    @cached_property
    def positions(self) -> Array:
        """Where each entry goes in an array of that size: the band, then the border's rows."""
        pair = self.sparsity.rows, self.sparsity.columns
        low, high = np.minimum(*pair), np.maximum(*pair)
        in_border = self.band * (self.bandwidth + 1) + (high - self.band) * len(self.order) + low
        return np.where(high < self.band, low * (self.bandwidth + 1) + high - low, in_border)


def differences(previous: Array) -> "scipy.sparse.csr_array":
    """Return the matrix that undoes running sums."""
    later, size = np.flatnonzero(previous >= 0), len(previous)
    lagged = scipy.sparse.csr_array((np.ones(len(later)), (later, previous[later])), (size, size))
    return scipy.sparse.eye_array(size, format="csr") - lagged


def factorisation_seconds(size: int, band: int, bandwidth: int) -> float:
    """Return a rough cost of one factorisation."""
    border = size - band
    band_work = band * (bandwidth + COLUMN_OVERHEAD) * (bandwidth + 1 + 2 * border)
    banded = BAND_SECONDS * (band_work if bandwidth else DIAGONAL_SHARE * band_work)
    corner = CORNER_SECONDS * size * border**2
    return CALL_SECONDS + banded + corner + PACKING_SECONDS * size * (border + bandwidth)


class Factors:
    """The Cholesky factors L of a batch of precisions, as frames x = mean + basis · scale · L⁻ᵀ z.

    A method takes one row for each precision, or any number of rows if there is only one.

    Parameters
    ----------
    entries : array of shape (precision, entry)
    slopes : array of shape (precision, coordinate)
        The gradients at ``centre``. Like the entries, they are in units of ``scale``.

    Attributes
    ----------
    failed : array of bool
        The precisions that are not positive definite. Their factors mean nothing.
    """

    def __init__(
        self, layout: Layout, centre: Array, scale: Array, entries: Array, slopes: Array
    ) -> None:
        count, size, band = len(entries), len(scale), layout.band
        self._layout, self._scale, self._count = layout, scale, count
        packed = np.zeros((count, layout.floats))
        packed[:, layout.positions] = entries
        in_band = band * (layout.bandwidth + 1)
        self._band = packed[:, :in_band].reshape(count, band, layout.bandwidth + 1).copy()
        border = packed[:, in_band:].reshape(count, size - band, size)
        self.failed = ~np.isfinite(entries).all(axis=1)
        self._factorise_band()
        self._coupling = self._solve_band(border[:, :, :band], "N")
        self._corner = border[:, :, band:] - self._coupling @ self._coupling.swapaxes(1, 2)
        self._invert_corner()
        self.diagonal = np.hstack([1 / self._band[..., 0], np.einsum("rii->ri", self._corner)])
        self.log_volume = np.log(self.diagonal * scale).sum(axis=1) + layout.log_volume
        self.mean = centre + self.stretch(self._forward(slopes[:, None]))
        self.failed |= ~np.isfinite(self.mean.sum(axis=1) + self.log_volume)

    def _factorise_band(self) -> None:
        if not self._layout.bandwidth:
            self._band = np.sqrt(self._band)
            self.failed |= ~(self._band > 0).all(axis=(1, 2))
        else:
            for row, band in enumerate(self._band):
                band.T[:], info = scipy.linalg.lapack.dpbtrf(band.T, lower=1)
                self.failed[row] |= info != 0
        # The bands are solved end to end, where one NaN would spread.
        self._band[self.failed] = np.eye(1, self._layout.bandwidth + 1)

    def _invert_corner(self) -> None:
        """Replace each Schur complement by the inverse of its Cholesky factor."""
        for row, corner in enumerate(self._corner if self._corner.size else ()):
            factor, info = scipy.linalg.lapack.dpotrf(corner, lower=1)
            corner[:] = np.eye(len(corner)) if info else scipy.linalg.lapack.dtrtri(factor, 1)[0]
            self.failed[row] |= info != 0

    def _solve_band(self, y: Array, transpose: str) -> Array:
        """Solve with the band's factor, for y of shape (precision, vector, coordinate)."""
        if not self._layout.bandwidth or not y.size:
            return y / self._band[:, None, :, 0]
        finite = np.fmin(np.fmax(y.swapaxes(0, 1), -LARGEST), LARGEST, order="C")
        columns = finite.reshape(y.shape[1], -1).T
        stacked = self._band.reshape(-1, self._layout.bandwidth + 1).T
        solved = scipy.linalg.lapack.dtbtrs(stacked, columns, "L", transpose, overwrite_b=1)[0]
        return solved.T.reshape(y.shape[1], self._count, -1).swapaxes(0, 1)

    def _parts(self, y: Array) -> tuple[Array, Array]:
        y = y.reshape(self._count, -1, len(self._scale))
        return y[..., : self._layout.band], y[..., self._layout.band :]

    def _joined(self, band: Array, border: Array) -> Array:
        return np.concatenate([band, border], axis=2).reshape(-1, len(self._scale))

    def _forward(self, y: Array) -> Array:
        """Return L⁻¹ y for each row."""
        band, border = self._parts(y)
        band = self._solve_band(band, "N")
        border = (border - band @ self._coupling.swapaxes(1, 2)) @ self._corner.swapaxes(1, 2)
        return self._joined(band, border)

    def stretch(self, z: Array) -> Array:
        """Return offsets from the mean for rows of standard coordinates."""
        band, border = self._parts(z)
        border = border @ self._corner
        y = self._joined(self._solve_band(band - border @ self._coupling, "T"), border)
        return self._layout.offsets(y * self._scale)

    def pull(self, gradient: Array) -> Array:
        """Return gradients in standard coordinates."""
        return self._forward(self._layout.pulled(gradient) * self._scale)

    def whiten(self, offset: Array) -> Array:
        """Undo `stretch`."""
        band, border = self._parts(self._layout.coordinates(offset) / self._scale)
        z, length = border @ self._coupling, self._layout.band
        for lag in range(self._layout.bandwidth + 1):
            z[..., : length - lag] += self._band[:, None, : length - lag, lag] * band[..., lag:]
        border = np.linalg.solve(self._corner.swapaxes(1, 2), border.swapaxes(1, 2))
        return self._joined(z, border.swapaxes(1, 2))
