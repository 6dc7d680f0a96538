"""A model that calls the user's code once for each subject, and its copy with an emulator."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from math import prod
from typing import NoReturn

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.blockwise import Blockwise

from pymc_rdim.backend.batch_ops import BatchOp
from pymc_rdim.backend.gathers import gathered
from pymc_rdim.backend.graph import (
    Simplifier,
    calls_user_code,
    core_op,
    is_dense,
    is_float,
    is_opaque,
    rebuilt,
)
from pymc_rdim.calls.evaluator import Evaluator
from pymc_rdim.errors import ModelError
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.model.crosscheck import Crosscheck
from pymc_rdim.model.noise import is_only_added
from pymc_rdim.model.target import Evaluable, Target
from pymc_rdim.numerics import Array
from pymc_rdim.reductions.emulator.density import Emulator

MIN_SUBJECTS, MAX_ARGUMENTS, MAX_RESULTS = 3, 14, 100_000


class GraphSubjects:
    """The calls in a target's graph, as tables with a row for each call, padded with zeros."""

    def __init__(self, target: Target, describe: Callable[[Target], Posterior]) -> None:
        self._target, self._describe = target, describe
        self._terms = list(target.terms.values())
        self._nodes = [node for node in toposort(self._terms) if is_opaque(core_op(node))]

    @cached_property
    def _tables(self) -> list[tuple[Variable, Variable]]:
        return [_as_rows(node) for node in self._nodes]

    @cached_property
    def is_population(self) -> bool:
        """Whether there are several calls, each with few arguments that no other call gives."""
        inputs = [v for node in self._nodes for v in node.inputs]
        outputs = [v for node in self._nodes for v in node.outputs]
        if (
            not self._nodes
            or len(outputs) > len(self._nodes)
            or not all(is_dense(v) and None not in v.type.shape for v in inputs + outputs)
            or not all(is_float(v) for v in outputs)
            or calls_user_code(inputs)
        ):
            return False
        (count, arguments), (_, results) = map(_padded_shape, zip(*self._tables, strict=True))
        is_small = arguments <= MAX_ARGUMENTS and count * results <= MAX_RESULTS
        return count >= MIN_SUBJECTS and is_small and 2 * arguments <= self._target.space.size

    @cached_property
    def is_added(self) -> bool:
        """Whether the results are log likelihoods."""
        return is_only_added(self._terms, [node.outputs[0] for node in self._nodes])

    @cached_property
    def _program(self) -> Evaluable:
        columns = zip(*self._tables, strict=True)
        return self._target.program(
            Simplifier(rule=gathered)([_padded(column) for column in columns])
        )

    def calls(self, x: Array) -> tuple[Array, Array]:
        """Return arguments and results, of shape (subject, entry, row), at rows just evaluated."""
        target = self._target
        values = target.space.split(x[target.prior_allows(x)])
        arguments, results = self._program(values, target.context)
        return np.moveaxis(arguments, 0, 2), np.moveaxis(results, 0, 2)

    def emulated(self, emulator: Emulator) -> Posterior:
        """Return the posterior with the emulator's results in place of the calls'."""
        arguments = _padded([arguments for arguments, _ in self._tables])
        results, swaps, start = _emulation(emulator)(arguments), {}, 0
        for node, (_, own) in zip(self._nodes, self._tables, strict=True):
            (count, width), (output,) = own.type.shape, node.outputs
            part = results[start : start + count, :width].reshape(output.type.shape)
            swaps[output], start = part.astype(output.dtype), start + count
        terms = Simplifier(rule=gathered)(rebuilt(self._terms, swaps=swaps))
        return self._describe(_Emulated(self._target, terms))


def _emulation(emulator: Emulator) -> BatchOp:
    """Return the emulator as an Op with a gradient, from and to tables."""
    count, results, monomials = emulator.coefficients.shape
    cost = 1.5 * count * monomials * (1 + results / 10)
    tables = [
        pt.tensor(dtype="float64", shape=(count, n)) for n in (emulator.centre.shape[1], results)
    ]
    backward = BatchOp(partial(_in_blocks, emulator.pulled_back), tables[:1], 3 * cost)
    return BatchOp(partial(_in_blocks, emulator), tables[1:], cost, backward)


def _in_blocks(function: Callable[..., Array], *tables: Array) -> list[Array]:
    """Apply a function with rows as the last axis, to so few at a time that they stay in cache."""
    rows, step = max(map(len, tables)), max(32, 4096 // tables[0].shape[1])
    full = [np.broadcast_to(t, (rows, *t.shape[1:])).transpose(1, 2, 0) for t in tables]
    parts = [function(*(t[..., i : i + step].copy() for t in full)) for i in range(0, rows, step)]
    return [np.concatenate([part.transpose(2, 0, 1) for part in parts])]


def _as_rows(node: Apply) -> tuple[Variable, Variable]:
    """Return a node's varying arguments and its results, each with a row for every call."""
    axes = node.op.batch_ndim(node) if isinstance(node.op, Blockwise) else 0
    batch = node.outputs[0].type.shape[:axes]

    def rows(variable: Variable) -> Variable:
        core = variable.type.shape[axes:]
        if variable.type.shape[:axes] != batch:
            variable = pt.broadcast_to(variable, batch + core)
        return variable.astype("float64").reshape((prod(batch), prod(core)))

    varying = [rows(v) for v in node.inputs if not isinstance(v, Constant)]
    return pt.concatenate(varying, axis=1), rows(node.outputs[0])


def _padded_shape(tables: Sequence[Variable]) -> tuple[int, int]:
    return sum(t.type.shape[0] for t in tables), max(t.type.shape[1] for t in tables)


def _padded(tables: Sequence[Variable]) -> Variable:
    width = _padded_shape(tables)[1]
    return pt.concatenate(
        [t if t.type.shape[1] == width else t @ np.eye(t.type.shape[1], width) for t in tables]
    )


class _Emulated(Target):
    """A target with other terms. PyMC's own function cannot stand in for it."""

    def __init__(self, target: Target, terms: Sequence[Variable]) -> None:
        self.__dict__.update(target.__dict__)
        self.evaluator, self.budget, self.crosscheck = Evaluator(), np.inf, Crosscheck(self)
        self.terms, self._next_check = dict(zip(target.terms, terms, strict=True)), np.inf
        self._build()

    def _prepared_terms(self) -> dict[Variable, Variable]:
        return self.terms

    def _despite(self, failure: Exception, x: Array) -> NoReturn:
        raise ModelError(f"The model failed with its calls emulated. {failure}") from failure
