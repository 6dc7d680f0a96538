"""A PyMC model as a batched log density on flat vectors."""

import copy
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
from pymc.logprob.transforms import LogTransform
from pytensor.graph.basic import Variable

from pymc_rdim.backend.graph import calls_user_code, is_float, prepare, substituted
from pymc_rdim.backend.literal import Compiled
from pymc_rdim.backend.program import NANOSECOND, Program
from pymc_rdim.backend.rearranging.sums import added, total
from pymc_rdim.calls.evaluator import Evaluator
from pymc_rdim.deadline import stop_if_late
from pymc_rdim.errors import LikelihoodError, ModelError, OutOfEvaluations
from pymc_rdim.model.crosscheck import FIRST_CHECK, TOLERANCE, Crosscheck
from pymc_rdim.model.evaluation.compiled_gradient import CompiledGradient
from pymc_rdim.model.evaluation.door import Door
from pymc_rdim.model.evaluation.failures import (
    UNIMPLEMENTED,
    Errors,
    Evaluable,
    GraphFailed,
    isolating_failures,
)
from pymc_rdim.model.evaluation.fallbacks import report_fault
from pymc_rdim.model.evaluation.gradient import Gradient, gradient_of
from pymc_rdim.model.evaluation.terms import ModelTerms
from pymc_rdim.numerics import Array

POINT_COST, COORDINATE_COST = 150, 40  # Nanoseconds that a point takes outside the graph.
USER_CODE_SECONDS = 1e-2  # What a call is taken to cost, as no graph shows it.
ROUNDINGS = 100  # A sum within this many rounding errors of zero is nothing else.


class Target(ModelTerms):
    """The log density of some of a model's variables, given the others.

    Data is frozen when the target is built; `is_stale` says when to build another.

    Parameters
    ----------
    model : pymc.Model
    variables : sequence of Variable
        Value variables.
    point : mapping, optional
        Initial values, in place of the model's.
    compile_kwargs : dict, optional
    executor : concurrent.futures.Executor, optional
    factors : sequence of Variable, optional
        The model variables whose terms are summed. All of them by default. With these,
        ``point`` must be complete.

    Attributes
    ----------
    terms : dict
        The ``written`` terms, restated in ``symbols`` and ready for `program`.
    is_opaque : bool
        Whether they call the user's code.
    crosscheck : Crosscheck
        Checks the density against PyMC's.
    fault : str or None
        Why PyMC's own function is being used, if it is.
    evaluations : int
        How many points have reached the likelihood, or the user's code on any other errand.
    budget : float
        Evaluating past this count raises `OutOfEvaluations`.
    """

    def __init__(
        self,
        model: pm.Model,
        variables: Sequence[Variable],
        point: Mapping[str, Any] | None = None,
        compile_kwargs: dict[str, Any] | None = None,
        executor: Executor | None = None,
        factors: Sequence[Variable] | None = None,
    ) -> None:
        super().__init__(model, variables, point, factors)
        self.evaluator, self.compile_kwargs = Evaluator(executor), compile_kwargs
        self.evaluations, self.budget = 0, np.inf
        self._context = [self.point[v.name] for v in self.others]
        self._contexts, self._next_check = 0, FIRST_CHECK
        self.fault: str | None = None
        self.crosscheck = Crosscheck(self)
        try:
            self._build()
        except (ModelError, LikelihoodError):
            raise
        except Exception as error:
            self.fall_back(f"The batched log density could not be built ({error!r}).")

    def _build(self) -> None:
        self.terms = self._prepared_terms()
        self._opaque = [factor for factor, term in self.terms.items() if calls_user_code([term])]
        self.is_opaque = bool(self._opaque)
        self._stages = [self._linked([self.summed(s)], self.extra) for s in self.staged_terms()]
        # Some tables, such as those of integers, say that a value is outside them only by raising.
        self._tolerated = [
            (IndexError,) if stage[0] in self.foreign and not is_float(stage[0]) else ()
            for stage in self.staged_factors()
        ]
        for derived in ("_gradient", "in_pymc"):
            self.__dict__.pop(derived, None)

    def summed(self, terms: Sequence[Variable]) -> Variable:
        """Return a graph for the sum of every element of some of the terms."""
        return added([term.sum(dtype="float64") for term in terms]) if self.fault else total(terms)

    @cached_property
    def in_pymc(self) -> "Target":
        """The same target, evaluated by PyMC's own compiled functions."""
        twin = copy.copy(self)
        twin.fault = "This is the copy that PyMC evaluates."
        twin.spend = self.spend  # type: ignore[method-assign]
        twin._build()
        return twin

    def fall_back(self, reason: str) -> None:
        """Use PyMC's own functions from now on, and say so."""
        twin = self.in_pymc
        self.fault = report_fault(reason)
        self._build()
        self._stages = twin._stages

    @property
    def context(self) -> list[Array]:
        """The values of ``others`` at which the density is evaluated."""
        return self._context

    @context.setter
    def context(self, values: list[Array]) -> None:
        # In place, for the copy that PyMC evaluates.
        self._context[:] = values
        self._contexts += bool(values)

    def _prepared_terms(self) -> dict[Variable, Variable]:
        terms = self.written
        if self.fault:
            return dict(zip(terms, self.prepare(list(terms.values())), strict=True))
        # A prior may put its mass where a sigmoid rounds to one; a likelihood adds none there.
        logged = [
            new
            for old, new in self.symbols.items()
            if isinstance(self.transform(old), LogTransform)
        ]
        transformed = [new for old, new in self.symbols.items() if self.transform(old)]
        prepared = prepare(
            list(terms.values()),
            self.symbols,
            check_bounds=self.model.check_bounds,
            summed=True,
            harmless=[logged if factor in self.model.free_RVs else transformed for factor in terms],
        )
        return dict(zip(terms, prepared, strict=True))

    def prepare(self, graphs: Sequence[Variable]) -> list[Variable]:
        """Restate graphs of the value variables in terms of `symbols`, ready to vectorise."""
        if self.fault:
            return substituted(graphs, self.symbols)
        transformed = [new for old, new in self.symbols.items() if self.transform(old)]
        harmless = [transformed] * len(graphs)
        return prepare(
            graphs, self.symbols, check_bounds=self.model.check_bounds, harmless=harmless
        )

    def program(
        self, graphs: Sequence[Variable], extra: Sequence[Variable] = (), in_pymc: bool = False
    ) -> Evaluable:
        """Vectorise prepared graphs over the variables, and any ``extra`` inputs after them.

        If they call the user's code, that is behind a `Door`. ``in_pymc`` has PyMC compile them.
        """
        program = self._linked(graphs, extra, in_pymc)
        if not calls_user_code(graphs):
            return program
        return Door(self, program, [*(self.symbols[v] for v in self.variables), *extra], graphs)

    def _linked(
        self, graphs: Sequence[Variable], extra: Sequence[Variable], in_pymc: bool = False
    ) -> Program | Compiled:
        inputs, others = ([self.symbols[v] for v in vs] for vs in (self.variables, self.others))
        if self.fault or in_pymc:
            return Compiled(self.model, [*inputs, *extra, *others], graphs)
        return Program([*inputs, *extra], graphs, self.evaluator, others, self.compile_kwargs)

    def staged_terms(self) -> list[list[Variable]]:
        """Return the terms of `staged_factors`."""
        return [[self.terms[factor] for factor in stage] for stage in self.staged_factors()]

    def staged_factors(self) -> list[list[Variable]]:
        """Order the factors so that each sees only the points that earlier ones allow.

        Discrete priors come first, one at a time, because a category out of range cannot index.
        """
        prior: list[Variable] = []
        discrete, likelihood = [], []
        for factor in self.terms:
            if factor in self._opaque:
                likelihood.append(factor)
            elif factor not in self.model.free_RVs:
                (prior if self.is_opaque else likelihood).append(factor)
            elif is_float(factor):
                prior.append(factor)
            else:
                discrete.append([factor])
        return [stage for stage in (*discrete, prior, likelihood) if stage]

    @property
    def cost(self) -> float:
        """A rough count of seconds for one point, from the graph alone; the same on any machine."""
        in_graph = sum(stage.cost for stage in self._stages)
        seconds = NANOSECOND * (in_graph + POINT_COST + COORDINATE_COST * self.space.size)
        return max(seconds, USER_CODE_SECONDS) if self.is_opaque else seconds

    @property
    def call_cost(self) -> float:
        """The same for one batch, whatever its size."""
        return NANOSECOND * sum(stage.call_cost for stage in self._stages)

    @property
    def looped(self) -> list[str]:
        """The Ops that have run in a Python loop over rows or elements."""
        return [name for stage in self._stages for name in stage.looped]

    def log_density(self, x: Array) -> Array:
        """Return the unnormalised log density of each row. It may hold NaN."""
        try:
            result = self._through(self._stages, x)
        except GraphFailed as failure:
            result = self._despite(failure, x)
        if self.fault:
            return result
        self.crosscheck.note(x[~np.isfinite(result)])
        # A block was checked only under the other variables' initial values.
        if self._contexts >= self._next_check and np.isfinite(result).any():
            self._next_check = self.crosscheck.next_after(self._next_check)
            self.crosscheck.check(x[result >= np.nanmedian(result[np.isfinite(result)])])
            return self.log_density(x) if self.fault else result
        return result

    def _despite(self, failure: GraphFailed, x: Array) -> Array:
        """Evaluate with PyMC's function after an exception, unless that is the model's own."""
        cause = failure.__cause__
        if self.fault:
            raise LikelihoodError(*failure.args) from cause
        self.spend(1)
        try:
            self.crosscheck.as_written(failure.values)
        except Exception as error:
            if type(error) is type(cause) and not isinstance(error, UNIMPLEMENTED):
                raise LikelihoodError(*failure.args) from cause
        result = self.in_pymc.log_density(x)
        self.fall_back(f"The batched log density raised {cause!r}, and PyMC's does not.")
        return result

    def before_likelihood(self, x: Array) -> Array:
        """Return the sum of every stage's terms but the last one's."""
        return self._through(self._stages[:-1], x)

    def prior_allows(self, x: Array) -> Array:
        """Say which rows have positive density, as far as can be told without the user's code."""
        logp = self.before_likelihood(x) if self.is_opaque else self._through(self._stages, x)
        return logp > -np.inf

    def _through(self, stages: Sequence[Evaluable], x: Array) -> Array:
        finite = self.space.holds(x)
        result, rows = np.where(finite, 0.0, -np.inf), np.flatnonzero(finite)
        values = self.split(x if len(rows) == len(x) else x[rows])
        for stage, tolerated in zip(stages, self._tolerated, strict=False):
            if not len(rows):
                break
            if stage is self._stages[-1]:
                self.spend(len(rows))
            part = self.evaluate(stage, values, (), tolerated)
            result[rows] = self.added(result[rows], part)
            alive = part > -np.inf
            if not alive.all():
                rows, values = rows[alive], [value[alive] for value in values]
        return result

    def spend(self, rows: int) -> None:
        """Count evaluations that are about to be made, or raise if the budget has too few."""
        if self.evaluations + rows > self.budget:
            raise OutOfEvaluations
        self.evaluations += rows

    def spend_on_priors(self, points: int) -> None:
        """Count points that PyMC is about to take from the priors, if they call the user's code."""
        if not set(self._opaque).isdisjoint(self.model.free_RVs):
            self.spend(points)

    def added(self, logp: Array, part: Array) -> Array:
        """Add one stage's terms to those of the stages before it."""
        result = logp + part
        # Far out, a Potential that cancels the prior leaves nothing but rounding error.
        rounding = self.space.resolution * part
        if (is_coarse := rounding > TOLERANCE).any():
            result[is_coarse & (np.abs(result) < ROUNDINGS * rounding)] = np.nan
            # An overflow to +inf is as meaningless as NaN.
            result[result == np.inf] = np.nan
        return result

    def evaluate(
        self,
        program: Evaluable,
        values: list[Array],
        shape: tuple[int, ...] = (),
        tolerated: Errors = (),
    ) -> Array:
        """Run a program on rows of values, so that one bad row spoils no other.

        Its outputs are joined into ``shape``, and are NaN where a matrix or parameter is invalid,
        or the graph raises one of the ``tolerated`` errors.
        """
        stop_if_late()
        return isolating_failures(self, program, values, shape, tolerated)

    def offer_to_trace(self, x: Array) -> None:
        """Hand each `black_box` its remembered result at x, so the trace need not call it."""
        if self.fault:
            return
        self.evaluate(self._stages[-1], self.split(x[None]))
        for calls in self._stages[-1].calls:
            calls.offer_latest()

    @cached_property
    def _gradient(self) -> Gradient | None:
        return gradient_of(self)

    @property
    def has_gradient(self) -> bool:
        """Whether there is a gradient in every real variable. Asking builds it."""
        return self._gradient is not None

    def value_and_gradient(self, x: Array) -> tuple[Array, Array] | None:
        """Return the log density and the gradient at each row, or None if there is no gradient.

        The gradient is zero for integers, and wherever the log density is not finite. It is NaN at
        a row where it cannot be computed.
        """
        return None if self._gradient is None else self._gradient(x)

    def compiled_gradient(self, count: float) -> CompiledGradient | None:
        """Return a quicker `value_and_gradient`, if this many would repay compiling it."""
        compiled = None if self._gradient is None else self._gradient.compiled
        return compiled if compiled is not None and compiled.is_worth(count) else None
