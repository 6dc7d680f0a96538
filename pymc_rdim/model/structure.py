"""What a model's graph shows: the pieces of its terms, and where it is Gaussian."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum

from pymc_rdim.backend.gradient import NoGradient, derivatives, with_gradient
from pymc_rdim.backend.graph import (
    Simplifier,
    calls_user_code,
    core_op,
    equals,
    is_float,
    is_made_by,
    rebuilt,
    scalar_op,
    static_size,
)
from pymc_rdim.backend.linear import Role, guarded_branch, name_of, role_of, summands
from pymc_rdim.backend.rearranging.sums import added
from pymc_rdim.errors import BudgetError, ModelError
from pymc_rdim.model.evaluation.failures import Evaluable
from pymc_rdim.model.evaluation.fallbacks import WithFallback
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array

# A variable's degree as a polynomial in θ; the last stands for anything else.
CONSTANT, LINEAR, QUADRATIC, OTHER = range(4)
# By name, because these Ops move between modules.
_PRODUCTS = "Mul", "Dot", "BatchedDot", "StructuredDot", "Convolve1d"
_SOLVERS = "Solve", "SolveTriangular", "CholeskySolve"
# A variable that spoils the others' linearity joins φ if it is no larger than these. A longer one
# is seldom worth it, unless it would also spoil a Gaussian term, and is not Gaussian itself.
LEAN_SIZES = 10, 20
LEAST_SUMMED = 30  # A sum along a shorter axis leaves the precision sparse enough.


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
    op, last = core_op(node), node.inputs[-1]
    name, role = name_of(op), role_of(op)
    if name in ("Shape", "Shape_i"):
        return CONSTANT
    if role is Role.CHECKS:
        return given[0]
    if role and is_float(node.outputs[0]):
        return max(given)
    if name == "Second":
        return given[1]
    if name == "Switch" and (not given[0] or equals(last, -np.inf)):
        return max(given[1:])
    if isinstance(op, Scan):
        return _degree_of_scan(op, given)
    return _degree_of_product(name, given, last)


def _degree_of_product(name: str, given: list[int], last: Variable) -> int:
    if name in _PRODUCTS:
        return sum(given)
    if name == "Sqr" or (name == "Pow" and equals(last, 2)):
        return 2 * given[0]
    if (name == "TrueDiv" and not given[1]) or (name in _SOLVERS and not given[0]):
        return max(given)
    return OTHER


def _degree_of_scan(op: Any, given: list[int]) -> int:
    if max(given) != LINEAR:
        return OTHER
    inner = dict.fromkeys(op.inner_inputs, LINEAR)
    for inside, outside in ((op.inner_seqs, op.outer_seqs), (op.inner_non_seqs, op.outer_non_seqs)):
        inner.update(zip(inside(op.inner_inputs), outside(given), strict=True))
    found = degrees(op.inner_outputs, inner)
    return LINEAR if all(found.get(v, CONSTANT) <= LINEAR for v in op.inner_outputs) else OTHER


def splits(target: Target, most_shared: int) -> list["GraphSplit"]:
    """Return a split with few coordinates in φ, then one with as many as make the rest Gaussian.

    The log density has a gradient in the θ of each. Unless θ is Gaussian, it has one in φ too,
    as annealed paths use the whole gradient.
    """
    seen, found = [], []
    for limits in (LEAN_SIZES, (most_shared, most_shared)):
        latent = _choose_latent(target, *limits)
        is_latent = target.space.spread([v in latent for v in target.variables])
        is_new = latent and latent not in seen and np.count_nonzero(~is_latent) <= most_shared
        if is_new and _is_differentiable_in(target, latent):
            found.append(GraphSplit(target, np.flatnonzero(~is_latent)))
        seen.append(latent)
    found = [split for split in found if split.is_gaussian or target.has_gradient]
    return found[:1] + [split for split in found[1:] if split.is_gaussian]


def _is_differentiable_in(target: Target, variables: list[Variable]) -> bool:
    try:
        _plain_gradient(list(target.terms.values()), [target.symbols[v] for v in variables])
    except NoGradient:
        return False
    return True


def _plain_gradient(terms: Sequence[Variable], inputs: Sequence[Variable]) -> list[Variable]:
    return derivatives(added([term.sum() for term in terms]), inputs)


def _choose_latent(target: Target, most_nonlinear: int, most_non_gaussian: int) -> list[Variable]:
    """Take variables into θ from the largest down, unless they are small and would spoil it."""
    space, terms = target.space, list(target.terms.values())
    sizes = {v: where.size for v, where in zip(target.variables, space.coordinates, strict=True)}
    reals = [v for v in target.variables if is_float(v) and v.name not in space.angles]
    latent: list[Variable] = []
    before: dict[Variable, int] = {}
    # Among equals a model lists parents first, and the children are the better θ.
    for variable in sorted(reversed(reals), key=lambda v: -sizes[v]):
        after = degrees(terms, {target.symbols[v]: LINEAR for v in (*latent, variable)})
        own = target.terms.get(target.model.values_to_rvs[variable])
        others = [term for term in terms if term is not own]
        is_gaussian_lost = any(before.get(term) == QUADRATIC != after[term] for term in others)
        is_field = after.get(own) == QUADRATIC
        most = most_non_gaussian if is_gaussian_lost and not is_field else most_nonlinear
        # A few coordinates that are not Gaussian are better served by the general families.
        is_awkward = _spoils(others, before, after) or after.get(own, 0) == OTHER
        if (is_field and not latent) or sizes[variable] > most or not is_awkward:
            latent.append(variable)
            before = after
    return latent


def _spoils(terms: list[Variable], before: dict[Variable, int], after: dict[Variable, int]) -> bool:
    """Say whether anything behind the terms has ceased to be linear, or to be a polynomial."""
    return any(
        after.get(v) == OTHER != before.get(v) or before.get(v) == LINEAR != after[v]
        for v in ancestors(terms)
    )


class _Tensors:
    """Some graphs of a target's symbols, evaluated as the columns of one matrix."""

    def __init__(self, target: Target, what: str, graphs: list[Variable]) -> None:
        self._target, self._graphs = target, graphs
        self._program = WithFallback(target, what, graphs.copy, graphs.copy)

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        target, shapes = self._target, [graph.type.shape for graph in self._graphs]
        if not any(None in shape for shape in shapes):
            return shapes
        start = target.space.split(target.space.flatten(target.point)[None])
        try:
            return [value.shape[1:] for value in self._program(start, target.context)]
        except BudgetError:
            raise
        except Exception as error:
            raise ModelError(
                f"The model raised {error!r} at its initial point. Give initvals where it does not."
            ) from error

    @cached_property
    def size(self) -> int:
        return sum(map(prod, self.shapes))

    def __call__(self, values: list[Array]) -> Array:
        # A reduction goes where the prior is zero, and there an integer may be a bad index.
        return self._target.evaluate(self._program, values, (self.size,), (IndexError,))


class GraphSplit:
    """A target as parameters φ, at these coordinates, and a latent vector θ."""

    def __init__(self, target: Target, hyperparameters: Array) -> None:
        space = target.space
        self._target, self.hyperparameters = target, hyperparameters
        self.latent = np.setdiff1d(np.arange(space.size), hyperparameters)
        self._places = {
            target.symbols[v]: where
            for v, where in zip(target.variables, space.coordinates, strict=True)
            if where.size and where.flat[0] not in hyperparameters
        }
        terms = list(target.terms.values())
        self._degrees = degrees(terms, dict.fromkeys(self._places, LINEAR))
        self._gaussian = [t for t in terms if CONSTANT < self._degrees.get(t, 0) < OTHER]
        self._rest = [t for t in terms if self._degrees.get(t, 0) == OTHER]
        self._predictors = self._find_predictors()
        self.is_gaussian = not self._rest

    @cached_property
    def _forward(self) -> _Tensors:
        return _Tensors(self._target, "linear predictors", self._predictors)

    @cached_property
    def _inputs(self) -> list[Variable]:
        """Free tensors with the predictors' shapes."""
        shapes = [] if self.is_gaussian else self._forward.shapes
        pairs = zip(self._predictors, shapes, strict=True)
        return [pt.tensor(dtype=u.dtype, shape=shape) for u, shape in pairs]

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

    def _values(self, phi: Array, latent: Array) -> list[Array]:
        x = np.empty((len(phi), self._target.space.size))
        x[:, self.hyperparameters], x[:, self.latent] = self._possible(phi), latent
        return self._target.space.split(x)

    def _possible(self, phi: Array) -> Array:
        """Put the initial φ in place of any that the prior rules out, as it may be a bad index."""
        target = self._target
        if not target.space.is_integer[self.hyperparameters].any():
            return phi
        x = np.tile(target.space.flatten(target.point), (len(phi), 1))
        initial, x[:, self.hyperparameters] = x[:, self.hyperparameters], phi
        return np.where((target.before_likelihood(x) > -np.inf)[:, None], phi, initial)

    def _unflattened(self, rows: Array) -> list[Array]:
        return [
            rows[:, start:stop].reshape(len(rows), *u.type.shape).astype(u.dtype, copy=False)
            for u, start, stop in zip(self._inputs, self._ends, self._ends[1:], strict=False)
        ]

    def _gradient(
        self, terms: Sequence[Variable], inputs: Iterable[Variable], swaps: dict[Variable, Variable]
    ) -> Evaluable:
        """Return the gradient of the terms' sum, once these variables are swapped."""
        wanted, extra = list(inputs), self._inputs

        def batched() -> list[Variable]:
            return with_gradient([Simplifier(swaps)(terms) if swaps else terms], wanted)[1:]

        def plain() -> list[Variable]:
            return _plain_gradient(rebuilt(terms, swaps=swaps), wanted)

        try:
            return WithFallback(self._target, "gradient", batched, plain, extra)
        except NoGradient as error:  # `splits` offers no such split, but a stored one may be.
            raise ModelError(
                f"The envelope needs a gradient that this model lacks ({error}). Fit it again."
            ) from error

    @cached_property
    def _scores(self) -> Evaluable:
        cuts = dict(zip(self._predictors, self._inputs, strict=True))
        return self._gradient(self._rest, self._inputs, cuts)

    @cached_property
    def _slopes(self) -> Evaluable:
        pairs = zip(self._predictors, self._inputs, strict=True)
        linear = [(u * score).sum() for u, score in pairs]
        return self._gradient([*self._gaussian, *linear], self._places, {})

    def predictors(self, phi: Array, latent: Array) -> Array:
        """Return u. It has no columns if the model is Gaussian given φ."""
        if self.is_gaussian:
            return np.empty((len(phi), 0))
        return self._forward(self._values(phi, latent))

    def scores(self, phi: Array, predictors: Array) -> Array:
        """Return the gradient in u of the terms that are not Gaussian."""
        # Only the prior sees θ here, on the way to any code of the user's, and must allow it.
        latent = self._target.space.flatten(self._target.point)[self.latent]
        values = self._values(phi, latent) + self._unflattened(predictors)
        return self._target.evaluate(self._scores, values, (self._ends[-1],))

    def slopes(self, phi: Array, latent: Array, scores: Callable[[Array], Array]) -> Array:
        """Return the gradient in θ of the log density, with this function in place of `scores`."""
        values = self._values(phi, latent)
        if not self.is_gaussian:
            values += self._unflattened(scores(self.predictors(phi, latent)))
        return self._target.evaluate(self._slopes, values, (len(self.latent),))


def _is_power(variable: Variable) -> bool:
    return isinstance(scalar_op(variable), ps.Sqr | ps.Pow)


class Pieces:
    """Every element of every term, from before any sum that the term takes."""

    def __init__(self, target: Target) -> None:
        self._target = target

    @cached_property
    def _graphs(self) -> tuple[list[tuple[Variable, Variable]], ...]:
        """Pieces with their factors: of the terms without the user's code, and of the others."""
        own: list[tuple[Variable, Variable]] = []
        opaque: list[tuple[Variable, Variable]] = []
        for factor, term in self._target.terms.items():
            (opaque if calls_user_code([term]) else own).extend((p, factor) for p in _pieces(term))
        return own, opaque

    @cached_property
    def _parts(self) -> list[_Tensors]:
        return [_Tensors(self._target, "terms", [p for p, _ in pairs]) for pairs in self._graphs]

    @cached_property
    def is_data(self) -> Array:
        """Which elements come from an observed variable or a Potential."""
        priors = set(self._target.model.free_RVs)
        kinds = [factor not in priors for pairs in self._graphs for _, factor in pairs]
        return np.repeat(kinds, [prod(shape) for part in self._parts for shape in part.shapes])

    def __call__(self, x: Array) -> Array:
        """Return the elements, with shape (row, element)."""
        target, (own, opaque) = self._target, self._parts
        values = target.space.split(x)
        if not target.is_opaque:
            target.spend(len(x))
            return own(values)
        # One impossible element keeps a row from the user's code, but must not rule out the others.
        called = np.where(target.prior_allows(x)[:, None], opaque(values), 0.0)
        return np.hstack([own(values), called]) if own.size else called


def _pieces(term: Variable) -> list[Variable]:
    """Return tensors whose elements add up to those of the term, opening only what holds a sum."""
    if is_made_by(term, Sum):
        return _pieces(term.owner.inputs[0])
    size, signed = static_size(term), summands(term)
    if size and all(static_size(part) == size for _, part in signed):
        opened = [(sign, piece) for sign, part in signed for piece in _pieces(part)]
        if opened != signed:
            return [piece if sign > 0 else -piece for sign, piece in opened]
    if kept := guarded_branch(term):
        condition, branch = term.owner.inputs[0], term.owner.inputs[kept]
        if static_size(branch) == size and (inner := _pieces(branch)) != [branch]:
            branches = (0.0, -np.inf) if kept == 1 else (-np.inf, 0.0)
            return [*inner, pt.switch(condition, *branches)]
    return [term]
