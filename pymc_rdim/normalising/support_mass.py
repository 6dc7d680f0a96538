"""The support mass: the probability of the values that a transform, or a dtype, allows."""

from collections.abc import Callable, Sequence
from copy import copy
from math import lgamma, prod
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Interval, LogExpM1, Ordered
from pymc.logprob.transforms import IntervalTransform, LogOddsTransform, LogTransform
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable

from pymc_rdim.exact.target.space import integer_range
from pymc_rdim.model.priors import laws
from pymc_rdim.model.priors.laws import fixed_value
from pymc_rdim.numerics import Array

_MONOTONE = (Interval, IntervalTransform, LogExpM1, LogOddsTransform, LogTransform)
_FAR = 1e30  # Stands for infinity, where many distribution functions give NaN.
MAX_REFINEMENTS = 6
MIN_MASS = 1e-10  # A smaller difference of distribution functions has lost its digits.
CELLS = 2000  # The quadrature has about this many cells for each distribution.
MAX_GRID = 2e6  # Values of distribution functions that are held at once.
TOLERANCE = 1e-4  # In nats, far below any Monte Carlo error.


def is_default(step: Any, law: Variable) -> bool:
    """Say whether a transform is the one that PyMC gives this law."""
    default = laws.default_transform(law)
    # pymc.dims has classes of its own, with the same names.
    is_pymcs = type(step).__module__.startswith("pymc.")
    if not (type(step) is type(default) or is_pymcs) or step.name != getattr(default, "name", 0):
        return False
    if step.name == "zerosum" and hasattr(step, "zerosum_axes"):
        return step.zerosum_axes == default.zerosum_axes
    if step.name != "interval":
        return True
    if hasattr(step, "args_fn"):
        return getattr(step.args_fn, "__code__", None) is default.args_fn.__code__
    ends = (fixed_value(pt.as_tensor(end)) for end in default.get_a_and_b(law.owner.inputs)[:2])
    return all(
        end is not None and np.array_equal(np.squeeze(end), np.squeeze(given.data))
        for end, given in zip(ends, (step.lower, step.upper), strict=True)
    )


def only_restricts(steps: Sequence[Any]) -> bool:
    """Say whether transforms map one to one onto some values, and have no inverse elsewhere."""
    return all(type(step) in (*_MONOTONE, Ordered) for step in steps)


def log_support_mass(law: Variable, shape: tuple[int, ...], steps: Sequence[Any]) -> float | None:
    """Return the log probability of the transforms' image; None if there is no quick way to it."""
    order = steps[-1] if steps and type(steps[-1]) is Ordered else None
    steps = steps[:-1] if order else steps
    bare = laws.unwrapped(law)
    # A transposition moves the axes that the parameters and the order refer to.
    is_aligned = "DimShuffle" not in map(laws.kind, [law, *laws.parts(law)])
    if not steps or (len(steps) == 1 and is_default(steps[0], bare)):
        if not order:
            return 0.0
        if is_aligned and not order.positive and _is_exchangeable(bare):
            return -prod(shape[:-1]) * lgamma(shape[-1] + 1)
    if not (is_aligned and _has_elementwise_cdf(bare, steps)):
        return None

    def cdf(grid: Array) -> Array | None:
        x = pt.as_tensor(grid.reshape(-1, *[1] * len(shape)))
        for step in reversed(steps):
            x = step.backward(x, *law.owner.inputs)
        return _cdf(bare, x.clip(-_FAR, _FAR).astype(bare.dtype), (len(grid), *shape))

    if not order:
        return _log_between(cdf(np.array([-_FAR, _FAR])))
    return _log_in_order(cdf, order, prod(shape))


def _has_elementwise_cdf(law: Variable, steps: Sequence[Any]) -> bool:
    is_univariate = getattr(law.owner.op, "ndim_supp", None) == 0
    return is_univariate and all(type(step) in _MONOTONE for step in steps)


def _log_in_order(cdf: Callable[[Array], Array | None], order: Any, size: int) -> float | None:
    """Refine a grid until the probability of the order settles, and extrapolate (Richardson)."""
    distances = np.r_[10.0 ** np.arange(-12, 12, 0.25), _FAR]
    grid = np.r_[[] if order.positive else -distances[::-1], 0.0, distances]
    for _ in range(MAX_REFINEMENTS):
        if len(grid) * size > MAX_GRID or (values := cdf(grid)) is None:
            return None
        masses = np.abs(np.diff(values, axis=0))
        # An even number of pieces, so that every other point makes a coarser grid.
        pieces = 2 * np.ceil(np.sqrt(masses.reshape(len(masses), -1).max(axis=1)) * CELLS**0.5)
        ends = np.r_[0, np.cumsum(pieces.clip(2))]
        grid = np.interp(np.arange(ends[-1] + 1), ends, grid)
        if masses.max() < 4 / CELLS:
            values = values if order.ascending else values[..., ::-1]
            fine, coarse = _log_ordered(values), _log_ordered(values[::2])
            if abs(fine - coarse) < 3 * TOLERANCE:
                return fine + (fine - coarse) / 3
    return None


def log_in_dtype(law: Variable, shape: tuple[int, ...]) -> float | None:
    """Return the log probability that a discrete variable fits its dtype, or None as above."""
    low, high = integer_range(law.dtype)
    if -low > 2**30 or laws.kind(law) in ("BernoulliRV", "DiracDeltaRV"):
        return 0.0
    if laws.kind(law) == "CategoricalRV":
        categories = law.owner.inputs[-1].type.shape[-1]
        if categories is not None and categories <= high + 1:
            return 0.0
    if not isinstance(law.owner.op, RandomVariable):
        return None
    # PyMC casts the argument of a distribution function to the variable's dtype.
    op = copy(law.owner.op)
    op.dtype = "int64"
    wide = op.make_node(*law.owner.inputs).default_output()
    ends = np.array([low - 1, high]).reshape(-1, *[1] * len(shape))
    return _log_between(_cdf(wide, pt.as_tensor(ends), (2, *shape)))


def _cdf(law: Variable, x: Variable, shape: tuple[int, ...]) -> Array | None:
    try:
        values = fixed_value(pm.logcdf(law, x, warn_rvs=False))
    except NotImplementedError:
        return None
    if values is None or np.isnan(values).any():
        return None
    return np.broadcast_to(np.exp(values), shape)


def _log_between(ends: Array | None) -> float | None:
    if ends is None or (masses := np.abs(ends[1] - ends[0])).min(initial=1) < MIN_MASS:
        return None
    return float(np.log(masses).sum())


def _log_ordered(cdfs: Array) -> float:
    """Integrate over x₁ < … < xₙ, one variable at a time, given each one's F on a common grid."""
    below, total = np.ones(cdfs.shape[:-1]), 0.0
    for masses in np.moveaxis(np.abs(np.diff(cdfs, axis=0)), -1, 0):
        below[1:] = np.cumsum(masses * (below[1:] + below[:-1]) / 2, axis=0)
        below[0] = 0
        with np.errstate(all="ignore"):
            total += np.log(below[-1]).sum()
            below = below / below[-1]
    return float(total)


def _is_exchangeable(law: Variable) -> bool:
    node, parts = law.owner, laws.parts(law)
    if laws.kind(law) == "TruncatedRV":
        return _is_exchangeable(parts[0]) and all(map(_is_shared_by_last_axis, node.inputs[-2:]))
    is_plain = laws.kind(law) and (not parts or laws.is_derived(law))
    if not is_plain or getattr(node.op, "ndim_supp", None) != 0:
        return False
    return all(map(_is_shared_by_last_axis, node.op.dist_params(node)))


def _is_shared_by_last_axis(parameter: Variable) -> bool:
    if parameter.type.shape[-1:] in ((), (1,)):
        return True
    value = fixed_value(parameter)
    return value is not None and bool((value == value[..., :1]).all())
