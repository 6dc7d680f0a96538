"""Telling a peak of the density from one that rounding made.

Far out in a heavy-tailed prior, a difference such as lnΓ(a + x) − lnΓ(a) cancels to noise, which
may be thousands of nats above any true value. NUTS never goes there, but probes, scouts and the
envelope's tails do. The error of a sum Σxᵢ is about ε Σ|xᵢ| (Higham, 2002, section 4.2), and a log
density that is lost in that error counts as NaN.
"""

from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, toposort

from pymc_rdim.backend.graph import calls_user_code, is_float
from pymc_rdim.backend.linear import Role, name_of, role_of
from pymc_rdim.backend.rearranging.sums import added
from pymc_rdim.exact.target.rough_prior import RoughPrior
from pymc_rdim.model.evaluation.fallbacks import WithFallback
from pymc_rdim.model.priors.kinds import is_foreign
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array

LOST_NATS, LOST_SHARE = 3.0, 1e-3  # The error must pass both: the second is of the log density.
# Cancellation takes a huge number, so it is looked for only where a coordinate may be the log of
# one: it is transformed, or is in an exponent and has a prior narrower than LOG_SCALE.
FAR, LOG_SCALE = 18.0, 10.0


class Unrounded:
    """A target's log density, with NaN where rounding has left nothing of it."""

    def __init__(self, target: Target, prior: RoughPrior) -> None:
        space, self._target = target.space, target
        nodes = list(toposort(list(target.terms.values())))
        exponents = set(ancestors(n.inputs[0] for n in nodes if name_of(n.op) == "Exp"))
        is_exponent = space.spread([target.symbols[v] in exponents for v in target.variables])
        may_be_log = space.is_transformed | (is_exponent & (prior.scale < LOG_SCALE))
        # Among PyMC's own densities, it is the gamma functions that cancel.
        is_suspect = any(name_of(node.op) == "GammaLn" for node in nodes)
        is_suspect |= bool(target.model.potentials) or any(map(is_foreign, target.model.basic_RVs))
        self._logs = np.flatnonzero(may_be_log & ~space.is_integer & is_suspect)

    @cached_property
    def _magnitude(self) -> WithFallback:
        def graphs() -> list[Variable]:
            terms = [term for term in self._target.terms.values() if not calls_user_code([term])]
            return [added([size.sum(dtype="float64") for size in _magnitudes(terms)])]

        return WithFallback(self._target, "rounding error", graphs, graphs)

    def __call__(self, x: Array) -> Array:
        """Return the log density of each row."""
        target, logp = self._target, self._target.log_density(x)
        if not self._logs.size:
            return logp
        is_far = (np.abs(x[:, self._logs]) > FAR).any(axis=1)
        if (rows := np.flatnonzero(is_far & (logp > -np.inf))).size:
            error = np.finfo(float).eps * target.evaluate(self._magnitude, target.split(x[rows]))
            logp[rows[error > LOST_NATS + LOST_SHARE * np.abs(logp[rows])]] = np.nan
        return logp


def _magnitudes(terms: list[Variable]) -> list[Variable]:
    """Return each term as it would be if nothing in its sums cancelled."""
    found: dict[Variable, Variable] = {}

    def size(variable: Variable) -> Variable:
        return found.get(variable, pt.abs(variable)) if is_float(variable) else variable

    for node in toposort(terms):
        role, name, result = role_of(node.op), name_of(node.op), node.outputs[0]
        if len(node.outputs) > 1 or not is_float(result):
            continue
        if role is Role.SUBTRACTS:
            found[result] = added([pt.abs(size(v)) for v in node.inputs])
        elif role is Role.CHECKS:
            found[result] = size(node.inputs[0])
        elif name == "Switch":
            found[result] = node.op(node.inputs[0], *map(size, node.inputs[1:]))
        elif role & Role.NEVER_CANCELS:
            found[result] = pt.abs(node.op(*map(size, node.inputs)))
        elif name in ("Mul", "Dot"):
            # To first order, the error of each factor times the others.
            found[result] = added(
                [
                    node.op(*(pt.abs(size(v) if v is one else v) for v in node.inputs))
                    for one in node.inputs
                ]
            )
    return [size(term) for term in terms]
