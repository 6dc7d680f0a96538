"""A proof, from the graph alone, that a distribution's parameters are valid with probability one.

What is known of each parent, such as that it is positive, is carried through the operations that
make a parameter, and compared with what the distribution needs. This settles most models at no
cost. Where it fails nothing follows, but it tells which parents have to be tried.
"""

from collections.abc import Callable, Sequence
from enum import Flag, auto
from functools import reduce
from operator import and_, or_
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable, equal_computations
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.tensor.shape import Shape, Shape_i

from pymc_rdim.backend.graph import all_nodes, core_op, is_dense, is_float
from pymc_rdim.model.priors import laws
from pymc_rdim.model.priors.laws import fixed_value, kind, names


class Fact(Flag):
    """What holds of every element of a value, with probability one."""

    NOTHING = 0
    DEFINED = auto()  # It is not NaN.
    NONZERO = auto()
    NONNEGATIVE = auto()
    AT_MOST_ONE = auto()
    # A smooth function of continuous variables is zero everywhere or almost nowhere.
    SMOOTH = auto()
    SUMS_TO_ONE = auto()
    COVARIANCE = auto()
    FIXED = auto()


REAL = Fact.DEFINED
AT_LEAST_ZERO = REAL | Fact.NONNEGATIVE
POSITIVE = AT_LEAST_ZERO | Fact.NONZERO
ZERO_TO_ONE = AT_LEAST_ZERO | Fact.AT_MOST_ONE
PROBABILITY = ZERO_TO_ONE | Fact.NONZERO
SIMPLEX = AT_LEAST_ZERO | Fact.SUMS_TO_ONE

# What each distribution needs of its parameters, in order. Any other must be fixed.
DOMAINS: dict[str, tuple[Fact, ...]] = {
    f"{name}RV": domain
    for text, domain in {
        "Cauchy Gumbel HalfNormal Laplace LogNormal Logistic Moyal Normal": (REAL, POSITIVE),
        "AutoRegressive SkewNormal TruncatedNormal VonMises": (REAL, POSITIVE),
        "Dirichlet Exponential HalfCauchy StickBreakingWeights ZeroSumNormal": (POSITIVE,),
        "Beta Gamma HalfStudentT InvGamma Kumaraswamy WeibullBeta": (POSITIVE, POSITIVE),
        "StudentT": (POSITIVE, REAL, POSITIVE),
        "Bernoulli": (ZERO_TO_ONE,),
        "Geometric": (PROBABILITY,),
        "Poisson": (AT_LEAST_ZERO,),
        "Binomial": (AT_LEAST_ZERO, ZERO_TO_ONE),
        "NegBinomial": (POSITIVE, PROBABILITY),
        "Categorical Mixture": (SIMPLEX,),
        "Multinomial": (AT_LEAST_ZERO, SIMPLEX),
        "MvNormal": (REAL, Fact.COVARIANCE),
        "MvStudentT": (POSITIVE, REAL, Fact.COVARIANCE),
        "CAR": (REAL, Fact.FIXED, PROBABILITY | Fact.SMOOTH, POSITIVE),
    }.items()
    for name in text.split()
}
# What an operation on a draw needs of its other operands.
_OPERAND_DOMAINS = dict.fromkeys(laws.REARRANGING | names("Add IncSubtensor Scan Sub"), REAL)
_OPERAND_DOMAINS |= dict.fromkeys(names("Mul TrueDiv"), REAL | Fact.NONZERO)

_OF_TRANSFORM = {"log": POSITIVE, "logodds": PROBABILITY, "simplex": PROBABILITY | SIMPLEX}
_OF_COUNT = dict.fromkeys(names("Binomial Categorical NegBinomial Poisson", "RV"), AT_LEAST_ZERO)
_OF_COUNT |= {"BernoulliRV": ZERO_TO_ONE}
_OF_RESULT = dict.fromkeys(names("Cosh Exp Exp2 Softplus"), POSITIVE)
_OF_RESULT |= dict.fromkeys(names("Sigmoid Softmax"), PROBABILITY)
# These are NaN for some operands. Each that is not listed with what it needs is never trusted.
_NEEDS = dict.fromkeys(names("GammaLn Log Log10 Log2"), POSITIVE)
_NEEDS |= dict.fromkeys(names("Log1p Sqrt"), Fact.NONNEGATIVE) | {"Cholesky": Fact.COVARIANCE}
_NEEDS |= dict.fromkeys(
    names(
        """ArcCos ArcCosh ArcSin ArcTanh Assert BetaInc BetaIncInv CheckAndRaise CheckParameterValue
        Erfcinv Erfinv GammaInc GammaIncC GammaIncCInv GammaIncInv Hyp2F1 Iv Ive Jv Kve Log1mexp
        NdtriExp Pow Reciprocal TrueDiv"""
    ),
    Fact.FIXED,
)
# With these, a function can be constant over a region.
_STEPPED = laws.ROUNDING | names("Abs Clip IfElse Max Maximum Min Minimum Scan Switch")


def suspects(model: pm.Model, law: Variable) -> list[Variable] | None:
    """Return the parents that may make a law's parameters invalid; None if nothing can."""
    prover = _Prover(model)
    if kind(law) == "EulerMaruyamaRV":
        law = laws.inside(law)
    parts = list(laws.nested(law))
    is_truncated = any(kind(part) == "TruncatedRV" for part in parts)
    is_mixture = any(kind(part) == "MixtureRV" for part in parts)
    for part in parts:
        if kind(part) == "Scan":
            prover.enter(part)
        for parameter, domain in _requirements(part):
            # Had a fixed parameter failed its check, the model would have no density anywhere.
            # A mixture would, though: it survives a component whose scale is zero.
            is_checked = model.check_bounds and not (is_mixture and domain == POSITIVE)
            if is_checked and prover.is_fixed(parameter):
                continue
            # At the edge of such a domain the support shrinks, and a truncation may leave nothing.
            is_at_risk = is_truncated and domain in (AT_LEAST_ZERO, ZERO_TO_ONE)
            prover.require(parameter, Fact.FIXED if is_at_risk else domain)
    if not prover.unproved:
        return None
    found = {value.name for value in graph_inputs(prover.unproved)}
    return [rv for rv in model.free_RVs if rv.name in found]


def is_recursive(law: Variable) -> bool:
    """Say whether the parameters of a law's later elements are any function of its earlier ones."""
    return any(kind(part) in ("Scan", "EulerMaruyamaRV") for part in laws.nested(law))


def _requirements(law: Variable) -> list[tuple[Variable, Fact]]:
    """Pair what goes into a law, other than its parts, with what must hold of it."""
    node, name = law.owner, kind(law)
    if laws.is_derived(law) or name == "RandomWalkRV":
        return []
    if name == "TruncatedRV":
        pairs = [(bound, Fact.FIXED) for bound in node.inputs[-2:]]
    elif name in DOMAINS:
        domains = iter(DOMAINS[name])
        pairs = [(value, next(domains, Fact.FIXED)) for value in node.op.dist_params(node)]
    else:
        pairs = [(value, _OPERAND_DOMAINS.get(name, Fact.FIXED)) for value in laws.operands(law)]
    return [(value, domain) for value, domain in pairs if not laws.is_random(value)]


class _Prover:
    """The facts about the values in a model's laws, each found once.

    Attributes
    ----------
    unproved : list of Variable
        The values of which something had to be assumed.
    """

    def __init__(self, model: pm.Model) -> None:
        self._model, self._free = model, {rv.name: rv for rv in model.free_RVs}
        self._known: dict[Variable, Fact] = {}
        self._assumed: set[Variable] = set()
        self.unproved: list[Variable] = []

    def require(self, parameter: Variable, domain: Fact) -> None:
        """Prove that a parameter lies in a domain, or else add it to those unproved."""
        is_unchecked = domain is Fact.FIXED and not self._model.check_bounds
        if is_unchecked or domain not in self.facts(parameter):
            self.unproved.append(parameter)

    def enter(self, scan: Variable) -> None:
        """Take note of what a scan's step is given. Its state may be any real number."""
        op, outer = scan.owner.op, scan.owner.inputs
        self._known |= dict.fromkeys(op.inner_inputs, REAL | Fact.SMOOTH)
        inner = [*op.inner_seqs(op.inner_inputs), *op.inner_non_seqs(op.inner_inputs)]
        for inside, given in zip(inner, [*op.outer_seqs(outer), *op.outer_non_seqs(outer)]):  # noqa: B905
            if hasattr(given.type, "dtype"):
                self._known[inside] = self.facts(given)

    def facts(self, value: Variable) -> Fact:
        """Return what can be proved of a value."""
        self._propagate(value)
        return self._known[value] if value in self._known else _of_fixed(value)

    def is_fixed(self, value: Variable) -> bool:
        """Say whether a value depends on no free variable."""
        self._propagate(value)
        return self._is_known_fixed(value)

    def _is_known_fixed(self, value: Variable) -> bool:
        return Fact.FIXED in self._known.get(value, Fact.FIXED)

    def _propagate(self, value: Variable) -> None:
        """Find the facts about every value behind this one that is not fixed."""
        for leaf in graph_inputs([value], blockers=self._known):
            if leaf not in self._known and leaf.name in self._free:
                self._known[leaf] = self._of_parent(self._free[leaf.name])
        for node in toposort([value], blockers=self._known):
            for output in node.outputs:
                if not all(map(self._is_known_fixed, laws.operands(output))):
                    self._known[output] = self._of_result(output)

    def _of_result(self, value: Variable) -> Fact:
        """Where a result may be NaN, note its operands and go on as if it were not."""
        operands = laws.operands(value)
        facts = _of(value, list(map(self.facts, operands)))
        if facts and self._is_share(value):
            facts |= Fact.AT_MOST_ONE
        if not facts:
            self._assumed.add(value)
            self.unproved += operands
        elif not self._assumed.isdisjoint(operands):
            self._assumed.add(value)
            # An index or a condition decides whether a NaN gets through.
            self.unproved += [v for v in operands if not is_float(v)]
        return facts | REAL

    def _is_share(self, value: Variable) -> bool:
        """Know a / (a + b), as in a negative binomial that is given by its mean."""
        if kind(value) != "TrueDiv":
            return False
        part, whole = value.owner.inputs
        terms = whole.owner.inputs if whole.owner and kind(whole) == "Add" else []
        is_term = any(equal_computations([part], [term]) for term in terms)
        return is_term and all(Fact.NONNEGATIVE in self.facts(term) for term in terms)

    def _of_parent(self, rv: Variable) -> Fact:
        if not is_float(rv):
            return _OF_COUNT.get(kind(rv), REAL)
        facts = REAL | Fact.NONZERO | Fact.SMOOTH
        for step in laws.steps_of(self._model.rvs_to_transforms[rv])[:1]:
            facts |= _OF_TRANSFORM.get(step.name, Fact.NOTHING)
            if getattr(step, "positive", False):  # An ordered transform may be.
                facts |= POSITIVE
            if hasattr(step, "args_fn"):
                facts |= self._between(*step.args_fn(*laws.law_of(self._model, rv).owner.inputs))
        return facts

    def _between(self, lower: Any, upper: Any) -> Fact:
        ends = (lower, Fact.NONNEGATIVE), (upper, Fact.AT_MOST_ONE)
        found = [self.facts(pt.as_tensor(end)) & fact for end, fact in ends if end is not None]
        return reduce(or_, found, Fact.NOTHING)


def _of_fixed(value: Variable) -> Fact:
    """Read the facts from a value's numbers. One made from a shape has none here: it is a size."""
    facts = Fact.FIXED | Fact.SMOOTH
    numbers = fixed_value(value) if hasattr(value.type, "dtype") else None
    if numbers is None and any(isinstance(node.op, Shape | Shape_i) for node in toposort([value])):
        return facts | POSITIVE
    if numbers is None or not is_dense(value):
        return facts | REAL
    holds = {
        Fact.DEFINED: ~np.isnan(numbers),
        Fact.NONZERO: numbers != 0,
        Fact.NONNEGATIVE: numbers >= 0,
        Fact.AT_MOST_ONE: numbers <= 1,
    }
    return reduce(or_, (fact for fact, where in holds.items() if where.all()), facts)


def _of(value: Variable, operands: Sequence[Fact]) -> Fact:
    """Return the facts about the result of an operation, given those about its operands."""
    name, common = kind(value), reduce(and_, operands)
    if REAL not in common or _hides_a_partial_operation(value):
        return Fact.NOTHING
    if name in _RULES:
        facts = _RULES[name](value, operands)
    elif name in laws.REARRANGING:
        facts = _of_rearranged(value, operands)
    elif _NEEDS.get(name, REAL) in common:
        facts = _OF_RESULT.get(name, REAL)
    else:
        return Fact.NOTHING
    if name == "Softmax" and core_op(value.owner).axis in _last_axis(value):
        facts |= SIMPLEX
    is_smooth = Fact.SMOOTH in common and name not in _STEPPED and is_float(value)
    facts &= ~(Fact.FIXED | Fact.SMOOTH)
    return facts | Fact.SMOOTH if is_smooth and facts else facts


def _last_axis(value: Variable) -> list[Any]:
    """List the ways in which an Op may name a value's last axis."""
    return [-1, value.ndim - 1, (-1,), (value.ndim - 1,), *([None] if value.ndim == 1 else [])]


def _hides_a_partial_operation(value: Variable) -> bool:
    op = core_op(value.owner)
    if not isinstance(op, HasInnerGraph) or kind(value) in _OF_RESULT:
        return False
    return any(kind(node.outputs[0]) in _NEEDS for node in all_nodes(op.inner_outputs))


def _of_rearranged(value: Variable, operands: Sequence[Fact]) -> Fact:
    pairs = zip(laws.operands(value), operands, strict=True)
    # The operands of other dtypes are indices and lengths.
    sources = [facts for operand, facts in pairs if operand.dtype == value.dtype] or [REAL]
    order = getattr(value.owner.op, "new_order", None)
    only_pads = order and [*order] == [*"x" * order.count("x"), *range(value.owner.inputs[0].ndim)]
    return sources[0] if only_pads else reduce(and_, sources) & PROBABILITY


def _is_nonzero(facts: Fact) -> bool:
    return Fact.NONZERO in facts or (Fact.SMOOTH in facts and Fact.FIXED not in facts)


def _of_sum(value: Variable, terms: Sequence[Fact]) -> Fact:
    if Fact.NONNEGATIVE not in reduce(and_, terms):
        return REAL
    return AT_LEAST_ZERO | (reduce(or_, terms) & Fact.NONZERO)


def _of_difference(value: Variable, operands: Sequence[Fact]) -> Fact:
    """Know 1 − p for a probability."""
    minuend = fixed_value(value.owner.inputs[0])
    is_complement = minuend is not None and np.all(minuend == 1)
    if not is_complement or ZERO_TO_ONE not in operands[1]:
        return REAL
    return PROBABILITY if Fact.SMOOTH in operands[1] else ZERO_TO_ONE


def _of_maximum(value: Variable, operands: Sequence[Fact]) -> Fact:
    return reduce(or_, (facts & POSITIVE for facts in operands if AT_LEAST_ZERO in facts), REAL)


def _of_clipped(value: Variable, operands: Sequence[Fact]) -> Fact:
    _, lower, upper = operands
    return _of_maximum(value, [lower & upper]) | (lower & upper & Fact.AT_MOST_ONE)


def _of_cast(value: Variable, operands: Sequence[Fact]) -> Fact:
    return operands[0] if is_float(value) else operands[0] & ZERO_TO_ONE


def _of_magnitude(value: Variable, operands: Sequence[Fact]) -> Fact:
    return POSITIVE if _is_nonzero(operands[0]) else AT_LEAST_ZERO


def _of_product(value: Variable, factors: Sequence[Fact]) -> Fact:
    if len(factors) == 2 and len(set(value.owner.inputs)) == 1:
        return _of_magnitude(value, factors)
    common = reduce(and_, factors)
    return common & (PROBABILITY if Fact.NONNEGATIVE in common else POSITIVE)


def _of_quotient(value: Variable, operands: Sequence[Fact]) -> Fact:
    if not _is_nonzero(operands[-1]):
        return Fact.NOTHING
    return reduce(and_, operands) & POSITIVE


def _of_root(value: Variable, operands: Sequence[Fact]) -> Fact:
    return operands[0] & PROBABILITY if Fact.NONNEGATIVE in operands[0] else Fact.NOTHING


def _of_power(value: Variable, operands: Sequence[Fact]) -> Fact:
    if POSITIVE in operands[0]:
        return POSITIVE
    exponent = fixed_value(value.owner.inputs[1])
    if exponent is None or np.any(exponent <= 0):
        return Fact.NOTHING
    if Fact.NONNEGATIVE in operands[0] or np.all(exponent % 2 == 0):
        return _of_magnitude(value, operands)
    return REAL if np.all(exponent % 1 == 0) else Fact.NOTHING


def _of_matrix_product(value: Variable, operands: Sequence[Fact]) -> Fact:
    """Know LLᵀ for a covariance."""
    left, right = value.owner.inputs
    order = getattr(right.owner.op, "new_order", ()) if right.owner else ()
    is_transpose = [*order] == [*range(left.ndim - 2), left.ndim - 1, left.ndim - 2]
    is_gram = is_transpose and right.owner.inputs[0] is left and Fact.SMOOTH in operands[0]
    return REAL | Fact.COVARIANCE if is_gram else REAL


_RULES: dict[str, Callable[[Variable, Sequence[Fact]], Fact]] = {
    **dict.fromkeys(names("Add CumOp Sum"), _of_sum),
    **dict.fromkeys(names("Abs Sqr"), _of_magnitude),
    **dict.fromkeys(names("Mul Prod"), _of_product),
    **dict.fromkeys(names("Reciprocal TrueDiv"), _of_quotient),
    **dict.fromkeys(names("Dot Matmul"), _of_matrix_product),
    "Maximum": _of_maximum,
    "Clip": _of_clipped,
    "Cast": _of_cast,
    "Sub": _of_difference,
    "Sqrt": _of_root,
    "Pow": _of_power,
    "Sign": lambda value, operands: operands[0] & POSITIVE,
    "Switch": lambda value, operands: operands[1] & operands[2] & PROBABILITY,
}
