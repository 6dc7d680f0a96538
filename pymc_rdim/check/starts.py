"""Where scouts start: the prior, and the images of draws under common symmetries.

Each kind of start changes some variables of a draw. Many are tried, and those are kept that lose
least height for how far they go: a true copy of the mode loses none, and a Gaussian's tail loses
most.
"""

from collections.abc import Callable

import numpy as np
import scipy

from pymc_rdim.check.territory import Territory
from pymc_rdim.exact.moves import Walkers, count_step
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng

PRIOR_WIDTHS = 1.0, 1.0, 0.5, 4.0  # Of its scale. The last reaches an outlying datum's own mode,
TIMID_WIDTHS = 1.0, 0.5  # but the user's code is not sent so far.


def _some_variables(posterior: Posterior, rng: Rng, count: int) -> Array:
    """Mark, in each row, the coordinates of one variable and of a random share of the others."""
    variables = len(posterior.space.names)
    chosen = rng.random((count, variables)) < rng.random((count, 1)) ** 2
    chosen[np.arange(count), rng.integers(variables, size=count)] = True
    return chosen[:, posterior.space.spread(np.arange(variables))]


def _positions(posterior: Posterior, rng: Rng) -> tuple[Array, Array]:
    """Return each coordinate's index along a random axis of its variable, and the axis's length."""
    indices, lengths = [], []
    for shape in posterior.space.shapes:
        axis = rng.integers(len(shape)) if shape else 0
        indices.append(np.indices(shape or (1,))[axis].ravel())
        lengths.append(shape[axis] if shape else 1)
    return np.concatenate(indices), posterior.space.spread(lengths)


def _from_prior(posterior: Posterior, x: Array, rng: Rng) -> Array:
    """Draw every variable afresh."""
    prior = posterior.rough_prior
    widths = rng.choice(TIMID_WIDTHS if posterior.runs_user_code else PRIOR_WIDTHS, (len(x), 1))
    z = np.where(prior.boxed, rng.uniform(-1, 1, x.shape), widths * rng.standard_normal(x.shape))
    fresh = prior.centre + prior.scale * z
    if prior.draws is None:
        return fresh
    return np.where(rng.random((len(x), 1)) < 0.5, rng.choice(prior.draws, len(x)), fresh)


def _jittered(posterior: Posterior, x: Array, rng: Rng) -> Array:
    """Start where NUTS would: within one of the initial point."""
    return posterior.initial_point + ~posterior.space.is_integer * rng.uniform(-1, 1, x.shape)


def _partly_from_prior(posterior: Posterior, x: Array, rng: Rng) -> Array:
    """Draw some variables afresh, as a few coordinates are searched far sooner than all."""
    return np.where(_some_variables(posterior, rng, len(x)), _from_prior(posterior, x, rng), x)


def _reflected(posterior: Posterior, x: Array, rng: Rng) -> Array:
    """Change signs: of whole variables, of one factor in each, or of a series from some time on."""
    chosen = _some_variables(posterior, rng, len(x))
    indices, lengths = _positions(posterior, rng)
    mirror = np.where(rng.random((len(x), 1)) < 0.5, 0.0, posterior.rough_prior.centre)
    # A series changes its sign most easily where it is near the mirror.
    gaps = np.where(chosen & (lengths > 1), np.abs(x - mirror) / rng.random(x.shape), np.inf)
    nearest, anywhere = gaps.argmin(axis=1)[:, None], np.floor(rng.random((len(x), 1)) * lengths)
    places = np.where(rng.random((len(x), 1)) < 0.5, indices[nearest], anywhere)
    parts = np.array([chosen, indices == places, indices >= places, indices <= places])
    chosen &= parts[rng.integers(len(parts), size=len(x)), np.arange(len(x))]
    return np.where(chosen & ~posterior.space.is_integer, 2 * mirror - x, x)


def _permuted(posterior: Posterior, x: Array, rng: Rng) -> Array:
    """Swap two labels, along an axis of one length in most of the variables that have it."""
    space, new = posterior.space, x.copy()
    lengths = sorted({n for shape in space.shapes for n in shape if n > 1})
    for row in new if lengths else ():
        length = lengths[int(len(lengths) * rng.random() ** 2)]
        order, (i, j) = np.arange(length), rng.permutation(length)[:2]
        order[[i, j]], is_everywhere = (j, i), rng.random() < 0.5
        for where in space.coordinates:
            if length in where.shape and (is_everywhere or rng.random() < 0.5):
                axis = rng.choice(np.flatnonzero(np.equal(where.shape, length)))
                row[where] = row[where.take(order, axis)]
    return new


def _exchanged(posterior: Posterior, x: Array, rng: Rng) -> Array:
    """Swap variables that are alike in shape and transform, as two components of a model are."""
    space, new = posterior.space, x.copy()
    alike: dict[tuple[object, ...], list[Array]] = {}
    for name, dtype, where in zip(space.names, space.dtypes, space.coordinates, strict=True):
        alike.setdefault((name.endswith("__"), dtype, where.shape), []).append(where)
    for group in (np.array(group) for group in alike.values() if len(group) > 1):
        for row in new:
            first, second = group[rng.permutation(len(group))[:2]]
            row[first], row[second] = row[second], row[first]
    return new


def _recounted(posterior: Posterior, x: Array, rng: Rng) -> Array:
    """Step an integer or two. The reals may have a mode of their own for each value."""
    return count_step(posterior, x, rng) if posterior.has_integers else x


# Each kind, with its share of the scouts.
KINDS: tuple[tuple[Callable[[Posterior, Array, Rng], Array], float], ...] = (
    (_from_prior, 0.2),
    (_partly_from_prior, 0.3),
    (_reflected, 0.3),
    (_jittered, 0.08),
    (_permuted, 0.06),
    (_exchanged, 0.06),
    (_recounted, 0.25),
)


def scout_starts(territory: Territory, count: int, tries: int, rng: Rng) -> tuple[Walkers, Array]:
    """Return about this many starts outside the territory, and the coordinates each changed."""
    posterior, starts, changes = territory.posterior, [], []
    frame, is_real = territory.frame, ~posterior.space.is_integer
    for kind, share in KINDS:
        wanted = int(np.ceil(share * count))
        odds = _rarity(territory) if kind is _recounted and posterior.has_integers else None
        draws = rng.choice(territory.draws.x, wanted * tries, p=odds)
        if kind is _reflected:
            # An image may be far narrower than the mode, and then only the mode's core maps into
            # it.
            draws = frame.mean + (draws - frame.mean) * rng.random((len(draws), 1)) ** is_real
        x = posterior.space.rounded(posterior.wrapped(kind(posterior, draws, rng)))
        outside = np.flatnonzero(~territory.covers(x))
        tried = Walkers.at(posterior, x[outside])
        drop = territory.level + posterior.size / 2 - tried.logp
        loss = drop / (frame.whiten(tried.x - frame.mean) ** 2).sum(axis=1)
        changed = (x != draws)[outside]
        rows = _in_turns(loss, _novelties(posterior, tried.x, changed))
        rows = rows[np.isfinite(loss[rows])]
        # Half are taken as they come, as the best may all lie on one mode's heavy tail.
        best = (wanted + 1) // 2
        rows = np.r_[rows[:best], rng.permutation(rows[best:])[: wanted - best]]
        starts.append(tried.take(rows))
        changes.append(changed[rows])
    return Walkers.joined(starts), np.concatenate(changes)


def _rarity(territory: Territory) -> Array:
    """Return chances that favour the draws with an integer at the edge of its range."""
    values = np.rint(territory.draws.x[:, territory.posterior.space.is_integer])
    as_far = np.minimum(*(scipy.stats.rankdata(side * values, "max", axis=0) for side in (1, -1)))
    odds = 1 / as_far.min(axis=1)
    return odds / odds.sum()


def _novelties(posterior: Posterior, x: Array, changed: Array) -> Array:
    """Group the starts by the first coordinate that they change, and an integer's new value."""
    column = changed.argmax(axis=1)
    value = np.rint(x[np.arange(len(x)), column]) * posterior.space.is_integer[column]
    return column + posterior.size * value


def _in_turns(loss: Array, groups: Array) -> Array:
    """Order rows by loss, with the groups taking turns, as one variable's tail may be heaviest."""
    order = np.lexsort((loss, groups))
    places = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return order[np.lexsort((loss[order], places))]
