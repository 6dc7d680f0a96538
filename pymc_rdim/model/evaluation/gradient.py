"""A target's log density and its gradient, from one program."""

from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from pytensor.graph.basic import Variable

from pymc_rdim.backend.gradient import NoGradient, derivatives, with_gradient
from pymc_rdim.backend.program import Program
from pymc_rdim.backend.rearranging.sums import added
from pymc_rdim.errors import LikelihoodError
from pymc_rdim.model.evaluation.compiled_gradient import CompiledGradient
from pymc_rdim.model.evaluation.failures import Errors, GraphFailed
from pymc_rdim.model.evaluation.fallbacks import WithFallback
from pymc_rdim.numerics import Array

if TYPE_CHECKING:
    from pymc_rdim.model.target import Target


class Gradient:
    """The batched gradient, or PyTensor's plain one if that fails. See `gradient_of`."""

    def __init__(self, target: "Target") -> None:
        self._target, self._stages = target, len(target.staged_factors())
        self._shape = (self._stages + target.space.size,)
        self._inputs = [target.symbols[v] for v in target.variables]
        self._program = WithFallback(target, "gradient", self._batched, self._plain)

    def _batched(self) -> list[Variable]:
        return with_gradient(self._target.staged_terms(), self._inputs)

    def _plain(self) -> list[Variable]:
        twin = self._target.in_pymc
        sums = [twin.summed(stage) for stage in twin.staged_terms()]
        return [*sums, *derivatives(added(sums), self._inputs)]

    def __call__(self, x: Array) -> tuple[Array, Array]:
        """Return the log density and the gradient at each row."""
        target = self._target
        try:
            # Anything that an integer indexes waits for the prior, as the user's code does.
            is_guarded = target.is_opaque or target.space.is_integer.any()
            prior = target.before_likelihood(x) if is_guarded else np.zeros(len(x))
            return self._where_allowed(x, prior, ())
        except GraphFailed:
            # At a row that the prior rules out, or in the backward pass alone; or this raises.
            logp = target.log_density(x)
        return logp, self._where_allowed(x, logp, (Exception,))[1]

    def _where_allowed(self, x: Array, prior: Array, tolerated: Errors) -> tuple[Array, Array]:
        allowed = self._target.space.holds(x) & (prior > -np.inf)
        if allowed.all():
            return self._evaluated(x, tolerated)
        logp, gradient = np.where(np.isnan(prior), np.nan, -np.inf), np.zeros(x.shape)
        logp[allowed], gradient[allowed] = self._evaluated(x[allowed], tolerated)
        return logp, gradient

    def _evaluated(self, x: Array, tolerated: Errors) -> tuple[Array, Array]:
        target, stages = self._target, self._stages
        if not target.is_opaque:  # Otherwise the door counts.
            target.spend(len(x))
        joined = target.evaluate(self._program, target.space.split(x), self._shape, tolerated)
        logp, gradient = np.zeros(len(x)), np.require(joined[:, stages:], requirements="W")
        with np.errstate(invalid="ignore"):
            for part in joined[:, :stages].T:
                logp = np.where(logp > -np.inf, target.added(logp, part), logp)
        if not tolerated:  # Otherwise NaN is an exception at a row whose density is positive.
            gradient[~np.isfinite(logp)] = 0.0
        return logp, gradient

    @cached_property
    def compiled(self) -> CompiledGradient | None:
        """The same by Numba, if the graph is a plain function of reals and the user set no mode."""
        target, batched = self._target, self._program.program
        is_plain = not (target.others or target.space.is_integer.any() or target.compile_kwargs)
        # The user's code is behind a door, and a fault has put PyMC's function in place.
        if is_plain and isinstance(batched, Program):
            return CompiledGradient(target, self, batched)
        return None

    def can_run(self) -> bool:
        """Say whether the program runs at the initial point, or the model itself fails there."""
        target = self._target
        start = target.space.flatten(target.point)[None]
        with suppress(LikelihoodError), np.errstate(all="ignore"):
            try:
                target.evaluate(self._program, target.space.split(start), self._shape)
            except GraphFailed:
                return not np.isfinite(target.log_density(start)[0])
        return True


def gradient_of(target: "Target") -> Gradient | None:
    """Return the gradient, or None if PyTensor's own cannot be built or run either."""
    if target.space.is_integer.all() or target.noisy:
        return None
    try:
        gradient = Gradient(target)
    except NoGradient:
        return None
    return gradient if gradient.can_run() else None
