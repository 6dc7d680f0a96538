"""Finding where a Hessian is nonzero, and an order in which it is cheap to factorise."""

from collections.abc import Callable
from itertools import count, islice
from math import isqrt

import numpy as np
import scipy

from pymc_rdim.numerics import Array, Rng
from pymc_rdim.reductions.latent.precision import Layout, Sparsity, factorisation_seconds

MAX_ENTRIES = 2**22
PROBE_FLOATS = 2**20
MODULI = 4


def find_pattern(
    gradient: Callable[[Array], Array], x: Array, scale: Array, resolution: float, rng: Rng
) -> "scipy.sparse.csr_array | None":
    """Return which entries of the gradient change with which coordinates; None if too many do.

    Coordinates are moved together if they agree modulo a prime just above the root of their number.
    Two such primes name any coordinate, and more weed out coincidences, so this takes some 4√n
    gradients, and one for each coordinate that touches many others.
    """
    size = len(x)
    nudge = scale * rng.uniform(0.5, 1, size) * rng.choice([-1, 1], size)
    values = gradient(x + np.array([0 * nudge, nudge, np.abs(nudge)]))
    if not np.isfinite(values).all():
        return None
    noise = min(1e5 * resolution, 1e-5) * np.abs(values).sum(axis=0)

    def touched(labels: Array, probes: int) -> "scipy.sparse.csr_array":
        """Move the coordinates with each label; return what changed, with shape (entry, label)."""
        step, parts = max(1, PROBE_FLOATS // size), [scipy.sparse.csr_array((0, size), dtype=bool)]
        for first in range(0, probes, step):
            moved = np.arange(first, min(first + step, probes))[:, None] == labels
            change = np.abs(gradient(x + moved * nudge) - values[0])
            parts.append(scipy.sparse.csr_array(~(change <= noise)))
        return scipy.sparse.vstack(parts).T.tocsr()

    index, is_dense = np.arange(size), np.ones(size, bool)
    primes = list(islice(filter(_is_prime, count(isqrt(size) + 1)), MODULI))
    rows = columns = np.empty(0, int)
    if sum(primes) < size / 2:
        hits = [touched(index % primes[0], primes[0])]
        is_dense = np.diff(hits[0].indptr) > min(primes[0] / 3, 32)
        if is_dense.sum() * size > 4 * MAX_ENTRIES:
            return None
        hits += [touched(index % prime, prime) for prime in primes[1:]]
        rows, columns = _decoded(hits, primes, is_dense)
    dense = np.flatnonzero(is_dense)
    entries, labels = touched(np.where(is_dense, is_dense.cumsum() - 1, -1), len(dense)).nonzero()
    rows, columns = np.r_[rows, entries, index], np.r_[columns, dense[labels], index]
    pattern = scipy.sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), (size, size))
    return pattern + pattern.T if pattern.nnz <= MAX_ENTRIES else None


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, isqrt(number) + 1))


def _decoded(hits: list["scipy.sparse.csr_array"], primes: list[int], skip: Array) -> Array:
    """Return the pairs that agree with every residue seen, by the Chinese remainder theorem."""
    (rows, first), (p, q) = hits[0].nonzero(), primes[:2]
    rows, first = rows[~skip[rows]].astype(int), first[~skip[rows]].astype(int)
    which, second = hits[1][rows].nonzero()
    rows, first = rows[which], first[which]
    pairs = np.array([rows, first + p * ((second - first) * pow(p, -1, q) % q)])
    pairs = pairs[:, pairs[1] < len(skip)]
    for hit, prime in zip(hits, primes, strict=True):
        for entry, moved in ((0, 1), (1, 0)):
            if pairs.size:
                pairs = pairs[:, hit[pairs[entry], pairs[moved] % prime]]
    return pairs


def coloured(pattern: "scipy.sparse.csr_array") -> Sparsity:
    """Colour the columns greedily, reading each entry from the sparser of its two rows."""
    size = pattern.shape[0]
    order = np.argsort(-np.diff(pattern.indptr), kind="stable")
    rank, (rows, columns) = np.argsort(order), pattern.nonzero()
    is_read = rank[columns] <= rank[rows]
    # For each row, bit masks of the colours that are in it, and of those that are read from it.
    present, read, colours = [0] * size, [0] * size, np.zeros(size, int)
    is_lone = np.diff(pattern.indptr) == 1
    for column in order[~is_lone[order]].tolist():
        neighbours = pattern.indices[pattern.indptr[column] : pattern.indptr[column + 1]]
        reads = rank[column] <= rank[neighbours]
        readers, others, taken = neighbours[reads].tolist(), neighbours[~reads].tolist(), 0
        for row in readers:
            taken |= present[row]
        for row in others:
            taken |= read[row]
        bit = ~taken & (taken + 1)
        colours[column] = bit.bit_length() - 1
        for row in neighbours.tolist():
            present[row] |= bit
        for row in readers:
            read[row] |= bit
    return Sparsity(rows[is_read], columns[is_read], colours)


def lay_out(pattern: "scipy.sparse.csr_array", owners: Array, previous: Array) -> Layout:
    """Choose the border that is cheapest, with the rest in Cuthill and McKee's order.

    ``owners`` numbers the variable of each coordinate. The border takes whole variables, or single
    coordinates, in order of how many others they touch.
    """
    size, degrees = pattern.shape[0], np.diff(pattern.indptr)
    typical = (np.bincount(owners, degrees) / np.bincount(owners).clip(min=1))[owners]
    lengths = np.bincount(owners)[owners]
    borders = [np.ones(size, bool), np.zeros(size, bool)]
    borders += [typical >= level for level in np.unique(typical)[1:]]
    borders += [lengths < level for level in np.unique(lengths)[1:]]
    borders += [degrees > level for level in np.unique(2 ** np.log2(degrees).astype(int))]
    options = []
    for in_border in {border.tobytes(): border for border in borders}.values():
        band = np.flatnonzero(~in_border)
        width = 0
        if band.size:
            inner = pattern[band][:, band]
            turn = scipy.sparse.csgraph.reverse_cuthill_mckee(inner, symmetric_mode=True)
            rank, (rows, columns) = np.argsort(turn), inner.nonzero()
            band, width = band[turn], int(np.abs(rank[rows] - rank[columns]).max())
        order = np.r_[band, np.flatnonzero(in_border)]
        options.append((factorisation_seconds(size, len(band), width), order, len(band), width))
    _, order, band_size, width = min(options, key=lambda option: option[0])
    return Layout(coloured(pattern[order][:, order]), order, previous, band_size, width)
