"""The user's own code as a tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_rdim.backend.opaque import BlackBox
from pymc_rdim.model.initial import values_at_start


def black_box(
    fn: Callable[..., Any],
    *inputs: Any,
    vectorized: bool = False,
    shape: int | Sequence[int] | None = None,
) -> Variable:
    """Turn a plain Python function of the parameters into a tensor.

    Parameters
    ----------
    fn : callable
        Takes one NumPy array for each input, and returns a log likelihood or an array. It must
        give the same result for the same arguments. NaN counts as zero density.
    *inputs : tensor-like
        Model variables, expressions or data.
    vectorized : bool, default False
        If true, every argument has a leading batch axis, and so must the result.
    shape : int or sequence of int, optional
        The shape of one result: ``()`` for a scalar. Without it, ``fn`` is called once, at the
        model's initial point, to find out.

    Returns
    -------
    TensorVariable
        A ``float64`` tensor with no gradient.

    Examples
    --------
    >>> with pm.Model():
    ...     rate = pm.HalfNormal("rate")
    ...     pm.Normal("y", black_box(solve, rate), 0.1, observed=y)
    """
    if not callable(fn) or not inputs:
        raise TypeError("black_box takes a function and its inputs: black_box(fn, a, b).")
    tensors = [_as_tensor(value) for value in inputs]
    if shape is not None:
        result_type = pt.TensorType("float64", tuple(int(n) for n in np.atleast_1d(shape)))
        return BlackBox(fn, result_type, vectorized)(*tensors)
    values = values_at_start(tensors)
    (result,) = BlackBox(fn, None, vectorized).evaluate([values])
    op = BlackBox(fn, pt.TensorType("float64", result.shape), vectorized)
    op.known = values, result
    return op(*tensors)


def _as_tensor(value: Any) -> Variable:
    if isinstance(value, Variable):
        return value
    if isinstance(value, list | tuple) and any(isinstance(v, Variable) for v in value):
        return pt.stack(value)
    return pt.constant(np.asarray(value))
