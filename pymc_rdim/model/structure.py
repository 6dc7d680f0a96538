"""What a model's graph shows: the pieces of its terms, and where it is Gaussian."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum

from pymc_rdim.backend.gradient import with_gradient
from pymc_rdim.backend.graph import (
    Simplifier,
    core_op,
    equals,
    is_made_by,
    scalar_op,
    static_size,
)
from pymc_rdim.backend.literal import Compiled
from pymc_rdim.backend.program import Program
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array

# A variable's degree as a polynomial in θ; the last stands for anything else.
CONSTANT, LINEAR, QUADRATIC, OTHER = range(4)
# By name, because these Ops move between modules.
_LINEAR_OPS = frozenset(
    "Add Sub Neg Identity Cast Sum DimShuffle Reshape Subtensor AdvancedSubtensor IncSubtensor "  # noqa: SIM905
    "AdvancedSubtensor1 AdvancedIncSubtensor AdvancedIncSubtensor1 Join Split Alloc MakeVector "
    "SpecifyShape ExtractDiag AllocDiag Repeat TensorFromScalar ScalarFromTensor CumOp".split()
)
_PRODUCTS = frozenset("Mul Dot BatchedDot StructuredDot Convolve1d".split())  # noqa: SIM905
_SOLVERS = frozenset("Solve SolveTriangular CholeskySolve".split())  # noqa: SIM905
# A variable that spoils the others' linearity joins φ if it is no larger than these. A longer one
# is seldom worth it, unless it would also spoil a Gaussian term, and is not Gaussian itself.
LEAN_SIZES = 10, 20
LEAST_SUMMED = 30


def degrees(outputs: Sequence[Variable], known: dict[Variable, int]) -> dict[Variable, int]:
    """Return the degree of every variable behind the outputs, given those of some inputs.

    A mistake here costs speed and not exactness, as the chain uses the whole π.
    """
    found = dict(known)
    for node in toposort(outputs):
        given = [found.get(v, CONSTANT) for v in node.inputs]
        found.update(
            dict.fromkeys(node.outputs, min(_degree(node, given), OTHER) if any(given) else 0)
        )
    return found


def _degree(node: Apply, given: list[int]) -> int:
    op: Any = getattr(core_op(node), "scalar_op", None) if isinstance(node.op, Elemwise) else None
    op = op or core_op(node)
    name, last = type(op).__name__, node.inputs[-1]
    if name in ("Shape", "Shape_i"):
        return CONSTANT
    if name in _PRODUCTS:
        return sum(given)
    if name in _LINEAR_OPS and getattr(op, "mode", "add") == "add" and _is_float(node.outputs[0]):
        return max(given)
    if name == "Sqr" or (name == "Pow" and equals(last, 2)):
        return 2 * given[0]
    if name == "Switch" and (not given[0] or equals(last, -np.inf)):
        return max(given[1:])
    if name in ("Second", "CheckAndRaise", "Assert", "CheckParameterValue"):
        return given[name == "Second"]
    if (name == "TrueDiv" and not given[1]) or (name in _SOLVERS and not given[0]):
        return max(given)
    if isinstance(op, Scan) and max(given) == LINEAR:
        inner = dict.fromkeys(op.inner_inputs, LINEAR)
        for inside, outside in (
            (op.inner_seqs, op.outer_seqs),
            (op.inner_non_seqs, op.outer_non_seqs),
        ):
            inner.update(zip(inside(op.inner_inputs), outside(given), strict=True))
        found = degrees(op.inner_outputs, inner)
        return LINEAR if all(found.get(v, 0) <= LINEAR for v in op.inner_outputs) else OTHER
    return OTHER


def _is_float(variable: Variable) -> bool:
    return variable.type.dtype.startswith("float")


def splits(target: Target, most_shared: int) -> list["GraphSplit"]:
    """Return a split with few coordinates in φ, then one with as many as make the rest Gaussian."""
    seen, found = [], []
    for limits in (LEAN_SIZES, (most_shared, most_shared)):
        latent = _choose_latent(target, *limits)
        is_latent = target.space.spread([v in latent for v in target.variables])
        if latent and latent not in seen and np.count_nonzero(~is_latent) <= most_shared:
            found.append(GraphSplit(target, np.flatnonzero(~is_latent)))
        seen.append(latent)
    return found[:1] + [split for split in found[1:] if split.is_gaussian]


def _choose_latent(target: Target, most_nonlinear: int, most_non_gaussian: int) -> list[Variable]:
    """Take variables into θ from the largest down, unless they are small and would spoil it."""
    space, terms = target.space, list(target.terms.values())
    sizes = {v: where.size for v, where in zip(target.variables, space.coordinates, strict=True)}
    reals = [v for v in target.variables if _is_float(v) and v.name not in space.angles]
    latent: list[Variable] = []
    before: dict[Variable, int] = {}
    # Among equals a model lists parents first, and the children are the better θ.
    for variable in sorted(reversed(reals), key=lambda v: -sizes[v]):
        after = degrees(terms, {target.symbols[v]: LINEAR for v in (*latent, variable)})
        own = target.terms.get(target.model.values_to_rvs[variable])
        others = [term for term in terms if term is not own]
        spoiled = [v for v in ancestors(others) if after.get(v, 0) == OTHER != before.get(v, 0)]
        spoiled += [v for v in ancestors(others) if before.get(v) == LINEAR != after[v]]
        is_gaussian_lost = any(before.get(term) == QUADRATIC != after[term] for term in others)
        is_field = after.get(own) == QUADRATIC
        most = most_non_gaussian if is_gaussian_lost and not is_field else most_nonlinear
        # A few coordinates that are not Gaussian are better served by the general families.
        is_awkward = spoiled or after.get(own, 0) == OTHER
        if (is_field and not latent) or sizes[variable] > most or not is_awkward:
            latent.append(variable)
            before = after
    return latent


class GraphSplit:
    """A target as parameters φ, at these coordinates, and a latent vector θ."""

    def __init__(self, target: Target, shared: Array) -> None:
        space = target.space
        self._target, self.shared = target, shared
        self.latent = np.setdiff1d(np.arange(space.size), shared)
        self._places = {
            target.symbols[v]: where
            for v, where in zip(target.variables, space.coordinates, strict=True)
            if where.size and where.flat[0] not in shared
        }
        terms = list(target.terms.values())
        self._degrees = degrees(terms, dict.fromkeys(self._places, LINEAR))
        self._gaussian = [t for t in terms if CONSTANT < self._degrees.get(t, 0) < OTHER]
        self._rest = [t for t in terms if self._degrees.get(t, 0) == OTHER]
        self._predictors = self._find_predictors()
        self.is_gaussian = not self._rest

    @cached_property
    def _forward(self) -> Program | Compiled:
        return self._target.program(self._predictors)

    @cached_property
    def _inputs(self) -> list[Variable]:
        """Free tensors with the predictors' shapes."""
        target = self._target
        start = target.space.split(target.space.flatten(target.point)[None])
        values = [] if self.is_gaussian else self._forward(start, target.context)
        return [pt.tensor(dtype=str(u.dtype), shape=u.shape[1:]) for u in values]

    @cached_property
    def _ends(self) -> Array:
        return np.cumsum([0, *(static_size(u) or 0 for u in self._inputs)])

    def _find_predictors(self) -> list[Variable]:
        """Return the last variables on the way to the non-Gaussian terms that are linear in θ."""
        linear = {v for v, degree in self._degrees.items() if degree == LINEAR}
        found = []
        for variable in ancestors(self._rest, blockers=linear):
            # η, −η and y·η are one predictor.
            while variable in linear and is_made_by(variable, Elemwise | DimShuffle):
                varying = [v for v in variable.owner.inputs if not isinstance(v, Constant)]
                if len(varying) > 1:
                    break
                (variable,) = varying
            found += [variable] if variable in linear else []
        return list(dict.fromkeys(found))

    @cached_property
    def previous(self) -> Array:
        """For each entry of θ, the one before it along an axis that the graph sums, or −1."""
        previous = np.full(self._target.space.size, -1)
        squared = [v for v, degree in self._degrees.items() if degree > LINEAR and _is_power(v)]
        for variable in ancestors([*self._predictors, *squared]):
            op = variable.owner.op if variable.owner else None
            is_total = isinstance(op, Sum) or type(op).__name__ == "CumOp"
            if not is_total or self._degrees.get(variable) != LINEAR:
                continue
            summed = variable.owner.inputs[0]
            axis = np.ravel(-1 if op.axis is None else op.axis)[0]  # type: ignore[union-attr]
            for source in set(ancestors([summed])) & self._places.keys():
                if source.ndim == summed.ndim and source.type.shape[axis] >= LEAST_SUMMED:
                    where = np.moveaxis(self._places[source], axis, 0)
                    previous[where[1:]] = np.searchsorted(self.latent, where[:-1])
        return previous[self.latent]

    @cached_property
    def blocks(self) -> Array | None:
        """For each entry of u, the number of its tensor; None unless `scores` depends on φ."""
        inputs = set(ancestors(self._rest, blockers=self._predictors))
        if (
            not inputs
            & {self._target.symbols[v] for v in self._target.variables} - self._places.keys()
        ):
            return None
        return np.repeat(np.arange(len(self._inputs)), np.diff(self._ends))

    def _values(self, shared: Array, latent: Array) -> list[Array]:
        x = np.empty((len(shared), self._target.space.size))
        x[:, self.shared], x[:, self.latent] = shared, latent
        return self._target.space.split(x)

    def _unflattened(self, rows: Array) -> list[Array]:
        return [
            rows[:, start:stop].reshape(len(rows), *u.type.shape).astype(u.dtype, copy=False)
            for u, start, stop in zip(self._inputs, self._ends, self._ends[1:], strict=False)
        ]

    def _gradient(
        self, terms: Sequence[Variable], inputs: Iterable[Variable]
    ) -> Program | Compiled:
        return self._target.program(with_gradient([terms], list(inputs))[1:], self._inputs)

    @cached_property
    def _scores(self) -> Program | Compiled:
        cut = Simplifier(dict(zip(self._predictors, self._inputs, strict=True)))(self._rest)
        return self._gradient(cut, self._inputs)

    @cached_property
    def _slopes(self) -> Program | Compiled:
        pairs = zip(self._predictors, self._inputs, strict=True)
        linear = [(u * score).sum() for u, score in pairs]
        return self._gradient([*self._gaussian, *linear], self._places)

    def predictors(self, shared: Array, latent: Array) -> Array:
        """Return u. It has no columns if the model is Gaussian given φ."""
        if self.is_gaussian:
            return np.empty((len(shared), 0))
        return self._target.evaluate(self._forward, self._values(shared, latent), (self._ends[-1],))

    def scores(self, shared: Array, predictors: Array) -> Array:
        """Return the gradient in u of the terms that are not Gaussian."""
        values = self._values(shared, np.zeros(len(self.latent))) + self._unflattened(predictors)
        return self._target.evaluate(self._scores, values, (self._ends[-1],))

    def slopes(self, shared: Array, latent: Array, scores: Callable[[Array], Array]) -> Array:
        """Return the gradient in θ of the log density, with this function in place of `scores`."""
        values = self._values(shared, latent)
        if not self.is_gaussian:
            values += self._unflattened(scores(self.predictors(shared, latent)))
        return self._target.evaluate(self._slopes, values, (len(self.latent),))


def _is_power(variable: Variable) -> bool:
    return isinstance(scalar_op(variable), ps.Sqr | ps.Pow)


class Pieces:
    """Every element of every term, from before any sum that the term takes."""

    def __init__(self, target: Target) -> None:
        self._target = target

    @cached_property
    def _program(self) -> tuple[Program | Compiled, int]:
        target = self._target
        program = target.program([p for term in target.terms.values() for p in _pieces(term)])
        start = target.space.split(target.space.flatten(target.point)[None])
        return program, sum(output.size for output in program(start, target.context))

    def __call__(self, x: Array) -> Array:
        """Return the elements, with shape (row, element)."""
        program, size = self._program
        self._target.evaluations += len(x)
        return self._target.evaluate(program, self._target.space.split(x), (size,))


def _pieces(term: Variable) -> list[Variable]:
    """Return tensors whose elements add up to those of the term, opening only what holds a sum."""
    if is_made_by(term, Sum):
        return _pieces(term.owner.inputs[0])
    op, inputs = scalar_op(term), term.owner.inputs if term.owner else []
    size = static_size(term)
    if is_made_by(term, DimShuffle) or isinstance(op, ps.Add | ps.Sub | ps.Neg):
        signs = [1, -1][-len(inputs) :] if isinstance(op, ps.Sub | ps.Neg) else [1] * len(inputs)
        parts = [_pieces(v) for v in inputs]
        is_opened = any(part != [v] for part, v in zip(parts, inputs, strict=True))
        if is_opened and size and all(static_size(v) == size for v in inputs):
            return [
                p if sign > 0 else -p for sign, part in zip(signs, parts, strict=True) for p in part
            ]
    for kept, other in ((1, 2), (2, 1)) if isinstance(op, ps.Switch) else ():
        is_guard = equals(inputs[other], -np.inf) and static_size(inputs[kept]) == size
        if is_guard and (inner := _pieces(inputs[kept])) != [inputs[kept]]:
            branches = (0.0, -np.inf) if kept == 1 else (-np.inf, 0.0)
            return [*inner, pt.switch(inputs[0], *branches)]
    return [term]
