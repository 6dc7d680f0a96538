"""The user's own code as a tensor."""

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.blockwise import Blockwise

from pymc_rdim.backend.opaque import BlackBox
from pymc_rdim.errors import ModelError
from pymc_rdim.model.initial import values_at_start
from pymc_rdim.numerics import Array

_AXES = r"\((?:\w+(?:,\w+)*)?\)"


def black_box(
    fn: Callable[..., Any],
    *inputs: Any,
    vectorized: bool = False,
    shape: int | Sequence[int] | None = None,
    signature: str | None = None,
    noisy: bool = False,
) -> Variable:
    """Turn a plain Python function of the parameters into a tensor.

    Parameters
    ----------
    fn : callable
        Takes one NumPy array for each input, and returns a log likelihood or an array. Unless
        it is ``noisy``, it must give the same result for the same arguments. NaN or a masked value
        counts as zero density.
    *inputs : tensor-like
        Model variables, expressions or data.
    vectorized : bool, default False
        If true, every argument has a leading batch axis, and so must the result.
    shape : int or sequence of int, optional
        The shape of one result: ``()`` for a scalar. Without it, ``fn`` is called once, at the
        model's initial point, to find out.
    signature : str, optional
        The axes of one call's arguments and result, as for a NumPy gufunc: ``"(k),()->(t)"``.
        Any axes before those are broadcast, with one call for each element.
    noisy : bool, default False
        If true, ``fn`` also takes ``rng=``, a NumPy generator, and returns the log of an unbiased
        estimate of a likelihood, which the model may only add into its log density. With
        ``vectorized``, ``rng`` is a list, with a generator for each row.

    Returns
    -------
    TensorVariable
        A ``float64`` tensor with no gradient.

    Examples
    --------
    >>> with pm.Model():
    ...     rate = pm.HalfNormal("rate")
    ...     pm.Normal("y", black_box(solve, rate), 0.1, observed=y)

    With a row of ``parameters`` and a ``dose`` for each subject:

    >>> curves = black_box(solve, parameters, dose, signature="(k),()->(t)")
    """
    if not callable(fn) or not inputs:
        raise TypeError("black_box takes a function and its inputs: black_box(fn, a, b).")
    tensors = [_as_tensor(value) for value in inputs]
    lengths = None if shape is None else tuple(int(n) for n in np.atleast_1d(shape))
    if noisy:
        _require_rng(fn)
    make = partial(BlackBox, fn, vectorized=vectorized, noisy=bool(noisy))
    if signature is not None:
        return _broadcast(make, tensors, lengths, "".join(str(signature).split()))
    if lengths is not None:
        op = make(pt.TensorType("float64", lengths))
    else:
        op = _probed(make, values_at_start(tensors))
    return op(*tensors, pt.constant(np.int64(0))) if op.noisy else op(*tensors)


def _require_rng(fn: Callable[..., Any]) -> None:
    try:
        with suppress(ValueError):  # Compiled functions may not show their arguments.
            inspect.signature(fn).bind_partial(rng=None)
    except TypeError:
        raise TypeError(
            f"With noisy=True, {getattr(fn, '__name__', 'fn')} must take the keyword rng, and draw "
            "all its random numbers from that NumPy generator: def fn(theta, rng)."
        ) from None


def _probed(make: Callable[[Any], BlackBox], values: list[Array]) -> BlackBox:
    """Return the Op, with the shape that the function gives for these arguments."""
    probe = make(None)
    if probe.noisy:
        values = [*values, np.zeros((), "int64")]
    (result,) = probe.evaluate([values])
    op = make(pt.TensorType("float64", result.shape))
    op.offer([(values, result)])
    return op


def _broadcast(
    make: Callable[[Any], BlackBox],
    tensors: list[Variable],
    shape: tuple[int, ...] | None,
    signature: str,
) -> Variable:
    groups = [re.findall(r"\w+", group) for group in re.findall(_AXES, signature)]
    if (
        not re.fullmatch(f"{_AXES}(,{_AXES})*->{_AXES}", signature)
        or len(groups) != len(tensors) + 1
    ):
        raise ModelError(
            f"black_box cannot use signature={signature!r}. Name the axes of each of the "
            f"{len(tensors)} inputs and of one result, as in '(k),()->(t)' for two."
        )
    *axes, result_axes = groups
    lengths = _axis_lengths(signature, axes, [v.type.shape for v in tensors])
    if shape is None and all(name in lengths for name in result_axes):
        shape = tuple(lengths[name] for name in result_axes)
    if shape is None:
        values = values_at_start(tensors)
        firsts = [v[(0,) * (v.ndim - len(a)) + (...,)] for v, a in zip(values, axes, strict=True)]
        op = _probed(make, firsts)
    else:
        op = make(pt.TensorType("float64", shape))
    found = op.result_type.shape
    if len(found) != len(result_axes) or any(
        lengths.setdefault(name, n) != n for name, n in zip(result_axes, found, strict=True)
    ):
        raise ModelError(
            f"One result of {op} has shape {found}, which does not fit signature={signature!r}. "
            "Mend the signature, or give shape= the shape of one call's result."
        )
    if op.noisy:
        # Calls are numbered, as even two with the same arguments need independent estimates.
        cells: Any = sum(
            pt.zeros_like(v, dtype="int64").sum(list(range(v.ndim - len(a), v.ndim)))
            for v, a in zip(tensors, axes, strict=True)
        )
        tensors = [*tensors, pt.arange(cells.size).reshape(cells.shape, ndim=cells.ndim)]
        signature = signature.replace("->", ",()->")
    # Fixed lengths are checked above; PyTensor 2 would not parse them.
    return Blockwise(op, re.sub(r"\b(\d)", r"n\1", signature))(*tensors)


def _axis_lengths(
    signature: str, axes: list[list[str]], shapes: list[tuple[int | None, ...]]
) -> dict[str, int]:
    """Return the known length of each named axis, once the inputs are shown to fit."""
    lengths = {name: int(name) for name in re.findall(r"\b\d+\b", signature)}
    fits, batches = True, []
    for names, shape in zip(axes, shapes, strict=True):
        split = len(shape) - len(names)
        core = [(name, n) for name, n in zip(names, shape[split:]) if n is not None]  # noqa: B905
        fits &= split >= 0 and all(lengths.setdefault(name, n) == n for name, n in core)
        batches.append([1 if n is None else n for n in shape[:split]])
    try:
        np.broadcast_shapes(*batches)
    except ValueError:
        fits = False
    if not fits:
        raise ModelError(
            f"black_box's inputs have shapes {', '.join(map(str, shapes))}, which do not fit "
            f"signature={signature!r}. Each must end in the axes that it names, with one length "
            "for each name, and the axes before those must broadcast."
        )
    return lengths


def _as_tensor(value: Any) -> Variable:
    if isinstance(value, Variable):
        return value
    if isinstance(value, list | tuple) and any(isinstance(v, Variable) for v in value):
        return pt.stack(value)
    return pt.constant(np.asarray(value))
