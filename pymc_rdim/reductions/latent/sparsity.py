"""Finding where a Hessian is nonzero, and an order in which it is cheap to factorise.

Columns that share no row can be read from one product of the Hessian with their sum, so they get
one colour (Curtis, Powell and Reid, 1974); by symmetry, an entry need be readable in only one of
its two rows (Coleman and Moré, 1984). The band is in the reverse of Cuthill and McKee's order
(1969).
"""

from collections.abc import Callable
from itertools import count, islice
from math import isqrt

import numpy as np
import scipy

from pymc_rdim.numerics import Array, Rng
from pymc_rdim.reductions.latent.precision import Layout, Sparsity, factorisation_seconds

MAX_ENTRIES = 2**22  # Each trial holds and factorises its own.
PROBE_FLOATS = 2**20  # In one batch of gradients.
MODULI = 4  # Each further one weeds out false entries, for √n more gradients.
# A change is real if it exceeds so many rounding errors, or in single precision this share.
ROUNDING_MARGIN, MAX_NOISE = 1e5, 1e-5
# A row that answers to more residues than either limit would decode into too many false entries.
RESIDUES_PER_HIT, MAX_HITS = 3, 32
DENSE_SHARE = 0.75  # Of the entries, past which all are counted.
DENSE_EXCESS = 4  # Such rows may prove far from full, so they are tried up to this times the limit.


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
    noise = min(ROUNDING_MARGIN * resolution, MAX_NOISE) * np.abs(values).sum(axis=0)

    def touched(labels: Array, probes: int) -> "scipy.sparse.csr_array":
        """Move the coordinates with each label; return what changed, with shape (entry, label)."""
        step, parts = max(1, PROBE_FLOATS // size), [scipy.sparse.csr_array((0, size), dtype=bool)]
        for first in range(0, probes, step):
            moved = np.arange(first, min(first + step, probes))[:, None] == labels
            change = np.abs(gradient(np.where(moved, x + nudge, x)) - values[0])
            parts.append(scipy.sparse.csr_array(~(change <= noise)))
        return scipy.sparse.vstack(parts).T.tocsr()

    index, is_dense = np.arange(size), np.ones(size, bool)
    primes = list(islice(filter(_is_prime, count(isqrt(size) + 1)), MODULI))
    rows = columns = np.empty(0, int)
    if sum(primes) < size / 2:
        hits = [touched(index % primes[0], primes[0])]
        is_dense = np.diff(hits[0].indptr) > min(primes[0] / RESIDUES_PER_HIT, MAX_HITS)
        if np.count_nonzero(is_dense) * size > DENSE_EXCESS * MAX_ENTRIES:
            return None
        hits += [touched(index % prime, prime) for prime in primes[1:]]
        rows, columns = _decoded(hits, primes, is_dense)
    dense = np.flatnonzero(is_dense)
    own_labels = np.full(size, -1)
    own_labels[dense] = np.arange(len(dense))
    entries, labels = touched(own_labels, len(dense)).nonzero()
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
        bit = ~taken & (taken + 1)  # The lowest that is free.
        colours[column] = bit.bit_length() - 1
        for row in neighbours.tolist():
            present[row] |= bit
        for row in readers:
            read[row] |= bit
    return Sparsity(rows[is_read], columns[is_read], colours)


def lay_out(pattern: "scipy.sparse.csr_array", owners: Array, previous: Array) -> Layout:
    """Choose the border that is cheapest. ``owners`` numbers the variable of each coordinate."""
    size, options = pattern.shape[0], []
    if pattern.nnz > DENSE_SHARE * size**2 and size**2 <= MAX_ENTRIES:
        # The rest may only have been too small to see at this φ, and would save little.
        pattern = scipy.sparse.csr_array(np.ones((size, size), bool))
    for in_border in _borders(np.diff(pattern.indptr), owners):
        band, width = _narrowed(pattern, np.flatnonzero(~in_border))
        order = np.r_[band, np.flatnonzero(in_border)]
        options.append((factorisation_seconds(size, len(band), width), order, len(band), width))
    _, order, band_size, width = min(options, key=lambda option: option[0])
    return Layout(coloured(pattern[order][:, order]), order, previous, band_size, width)


def _borders(degrees: Array, owners: Array) -> list[Array]:
    """Return masks: all, none, the densest or the shortest variables, the densest coordinates."""
    mean_degrees = (np.bincount(owners, degrees) / np.bincount(owners).clip(min=1))[owners]
    lengths = np.bincount(owners)[owners]
    borders = [np.ones(len(owners), bool), np.zeros(len(owners), bool)]
    borders += [mean_degrees >= level for level in np.unique(mean_degrees)[1:]]
    borders += [lengths < level for level in np.unique(lengths)[1:]]
    borders += [degrees > level for level in np.unique(2 ** np.log2(degrees).astype(int))]
    return list({border.tobytes(): border for border in borders}.values())


def _narrowed(pattern: "scipy.sparse.csr_array", band: Array) -> tuple[Array, int]:
    """Return these coordinates in an order that makes their band narrow, and its width."""
    if not band.size:
        return band, 0
    inner = pattern[band][:, band]
    order = scipy.sparse.csgraph.reverse_cuthill_mckee(inner, symmetric_mode=True)
    rank, (rows, columns) = np.argsort(order), inner.nonzero()
    return band[order], int(np.abs(rank[rows] - rank[columns]).max())
