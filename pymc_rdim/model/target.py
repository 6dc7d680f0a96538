"""A PyMC model as a batched log density on flat vectors."""

import copy
import logging
import multiprocessing
import operator
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import scipy
from pymc.logprob.transforms import LogTransform
from pymc.logprob.utils import ParameterValueError
from pymc.pytensorf import find_rng_nodes
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.graph.utils import MethodNotDefined

from pymc_rdim.backend.gradient import derivatives, with_gradient
from pymc_rdim.backend.graph import (
    calls_user_code,
    lower_dims,
    prepare,
    shared_inputs,
    substituted,
    without_shape_draws,
)
from pymc_rdim.backend.literal import Compiled
from pymc_rdim.backend.program import Program
from pymc_rdim.backend.rearranging.sums import added, total
from pymc_rdim.calls.evaluator import Evaluator
from pymc_rdim.calls.workers import CallFailed, WorkersFailed
from pymc_rdim.compat import stored_value
from pymc_rdim.errors import BudgetError, LikelihoodError, ModelError
from pymc_rdim.exact.space import Space, describe
from pymc_rdim.model.crosscheck import Crosscheck
from pymc_rdim.model.initial import initial_point
from pymc_rdim.model.noise import Keys, noisy_boxes, refuse_biased, refuse_step
from pymc_rdim.model.priors.tables import is_foreign, within_tables
from pymc_rdim.numerics import Array

_log = logging.getLogger("pymc.rdim")

Evaluable = Program | Compiled
_UNIMPLEMENTED = NotImplementedError, MethodNotDefined


class Target:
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
    written : dict
        The elementwise log density of each factor that involves the variables, as PyMC wrote it.
    terms : dict
        The same in terms of ``symbols``, ready for `program`.
    noisy : list of BlackBox
        The Ops that make the density an estimate.
    keys : Keys
        Seeds them. ``extra`` holds its symbol, if the model needs that.
    witness : Crosscheck
        Checks the density against PyMC's.
    fault : str or None
        Why PyMC's own function is being used, if it is.
    evaluations : int
        How many points have reached the likelihood.
    budget : float
        Evaluating past this count raises `BudgetError`.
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
        self.model, self.variables = model, list(variables)
        self.evaluator, self.compile_kwargs = Evaluator(executor), compile_kwargs
        self.evaluations, self.budget = 0, np.inf
        self.is_whole = len(self.variables) == len(model.value_vars)
        is_part = factors is not None
        # PyMC 5's sample_posterior_predictive leaves each observed variable listed twice.
        factors = list(
            dict.fromkeys(factors or model.free_RVs + model.observed_RVs + model.potentials)
        )
        logps = map(without_shape_draws, lower_dims(model.logp(factors, sum=False)))
        terms = dict(zip(factors, logps, strict=True))
        _refuse_random(terms)
        self.keys, self.noisy = Keys(), noisy_boxes(list(terms.values()))
        self.extra = [self.keys.symbol] if self.noisy or noisy_boxes(model.deterministics) else []
        if self.noisy:
            refuse_biased(terms)
            refuse_step([] if self.is_whole else self.noisy, "a step on some of the variables")
            terms = dict(zip(terms, self.keys.inserted(list(terms.values())), strict=True))
        self.point = (
            dict(point) if point and is_part else _checked_point(initial_point(model), point or {})
        )
        self.symbols = {
            v: pt.TensorType(v.dtype, self.point[v.name].shape)(v.name) for v in model.value_vars
        }
        if not self.is_whole:
            terms = {f: t for f, t in terms.items() if set(variables) & set(ancestors([t]))}
        used = set(ancestors(terms.values()))
        self.others = [v for v in model.value_vars if v in used and v not in self.variables]
        self._context = [self.point[v.name] for v in self.others]
        self._contexts, self._next_check = 0, 100.0
        self.space = Space(
            names=tuple(v.name for v in variables),
            shapes=tuple(self.point[v.name].shape for v in variables),
            dtypes=tuple(v.dtype for v in variables),
            angles=tuple(
                v.name for v in variables if getattr(self.transform(v), "name", "") == "circular"
            ),
        )
        self._data: list[Variable] = []
        self.watch([*terms.values(), *model.free_RVs])
        self.foreign = [f for f in terms if f in model.free_RVs and is_foreign(f)]
        self.written = terms | {
            f: within_tables(terms[f], model.rvs_to_values[f]) for f in self.foreign
        }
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
        self._stages = [self.program([self._total(s)], self.extra) for s in self.staged_terms()]
        # Some tables, such as those of integers, say that a value is outside them only by raising.
        self._tolerated = [
            (IndexError,) if stage[0] in self.foreign and "float" not in stage[0].dtype else ()
            for stage in self.staged_factors()
        ]
        self.__dict__.pop("_gradient", None)

    def _total(self, terms: Sequence[Variable]) -> Variable:
        return added([term.sum(dtype="float64") for term in terms]) if self.fault else total(terms)

    @cached_property
    def in_pymc(self) -> "Target":
        """The same target, evaluated by PyMC's own compiled functions."""
        twin = copy.copy(self)
        twin.fault, twin.budget = "This is the copy that PyMC evaluates.", np.inf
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

    def transform(self, variable: Variable) -> Any:
        """Return a value variable's transform, or None."""
        return self.model.rvs_to_transforms[self.model.values_to_rvs[variable]]

    def _has(self, variable: Variable, transform: type) -> bool:
        return isinstance(self.transform(variable), transform)

    def _prepared_terms(self) -> dict[Variable, Variable]:
        terms = self.written
        if self.fault:
            return dict(zip(terms, self.prepare(list(terms.values())), strict=True))
        # A prior may put its mass where a sigmoid rounds to one; a likelihood adds none there.
        logged = [new for old, new in self.symbols.items() if self._has(old, LogTransform)]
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

    def program(self, graphs: Sequence[Variable], extra: Sequence[Variable] = ()) -> Evaluable:
        """Vectorise prepared graphs over the variables, and any ``extra`` inputs after them."""
        inputs, others = ([self.symbols[v] for v in vs] for vs in (self.variables, self.others))
        if self.fault:
            return Compiled(self.model, [*inputs, *extra, *others], graphs)
        return Program([*inputs, *extra], graphs, self.evaluator, others, self.compile_kwargs)

    def split(self, x: Array) -> list[Array]:
        """Return the values of the variables, and then of `extra`, for rows of flat vectors."""
        return self.space.split(x) + [self.keys.of(x) for _ in self.extra]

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
            elif factor.dtype.startswith("float"):
                prior.append(factor)
            else:
                discrete.append([factor])
        return [stage for stage in (*discrete, prior, likelihood) if stage]

    def watch(self, graphs: Sequence[Variable]) -> None:
        """Count the shared data behind these graphs among what makes the target stale."""
        self._data = list(dict.fromkeys(self._data + shared_inputs(graphs)))
        self._data_digest = self.data_digest()
        self._arrays = list(map(stored_value, self._data))

    def data_digest(self) -> list[tuple[Any, int]]:
        """Return checksums of the shared data as it is now."""
        values = [_contiguous(stored_value(v)) for v in self._data]
        return [(value.shape, zlib.crc32(value.data)) for value in values]

    def is_stale(self, thorough: bool = True) -> bool:
        """Say whether the data has changed; only a ``thorough`` look sees a change in place."""
        if not self._data:
            return False
        arrays = list(map(stored_value, self._data))
        if not thorough and all(map(operator.is_, arrays, self._arrays)):
            return False
        self._arrays = arrays
        return self.data_digest() != self._data_digest

    @property
    def cost(self) -> float:
        """A rough count of seconds for one point, from the graph alone; the same on any machine."""
        seconds = 1e-9 * (sum(stage.cost for stage in self._stages) + 150 + 40 * self.space.size)
        return max(seconds, 1e-2) if self.is_opaque else seconds

    @property
    def call_cost(self) -> float:
        """The same for one batch, whatever its size."""
        return 1e-9 * sum(stage.call_cost for stage in self._stages)

    @property
    def looped(self) -> list[str]:
        """The Ops that have run in a Python loop over rows or elements."""
        return [name for stage in self._stages for name in stage.looped]

    def log_density(self, x: Array) -> Array:
        """Return the unnormalised log density of each row. It may hold NaN."""
        try:
            result = self._through(self._stages, x)
        except _GraphFailed as failure:
            result = self._despite(failure, x)
        if not self.fault:
            self.crosscheck.note(x[~np.isfinite(result)])
        # A block was checked only under the other variables' initial values.
        if self._contexts >= self._next_check and np.isfinite(result).any():
            self._next_check *= np.inf if self.is_opaque else 10
            self.crosscheck.check(x[result >= np.nanmedian(result[np.isfinite(result)])])
            return self.log_density(x) if self.fault else result
        return result

    def _despite(self, failure: "_GraphFailed", x: Array) -> Array:
        """Evaluate with PyMC's function after an exception, unless that is the model's own."""
        cause = failure.__cause__
        try:
            if not self.fault:
                self.crosscheck.as_written(failure.values)
        except Exception as error:
            if type(error) is type(cause) and not isinstance(error, _UNIMPLEMENTED):
                raise LikelihoodError(*failure.args) from cause
        if self.fault:
            raise LikelihoodError(*failure.args) from cause
        result = self.in_pymc.log_density(x)
        self.fall_back(f"The batched log density raised {cause!r}, and PyMC's does not.")
        return result

    def prior_allows(self, x: Array) -> Array:
        """Say which rows have positive density, as far as can be told without the user's code."""
        return self._through(self._stages[: len(self._stages) - self.is_opaque], x) > -np.inf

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
            result[rows] = self._added(result[rows], part)
            alive = part > -np.inf
            if not alive.all():
                rows, values = rows[alive], [value[alive] for value in values]
        return result

    def spend(self, rows: int) -> None:
        """Count evaluations that are about to be made, or raise if the budget has too few."""
        if self.evaluations + rows > self.budget:
            raise BudgetError
        self.evaluations += rows

    def _added(self, logp: Array, part: Array) -> Array:
        """Add one stage's terms to those of the stages before it."""
        result = logp + part
        # Far out, a Potential that cancels the prior leaves nothing but rounding error.
        rounding = self.space.resolution * part
        if (rounding > 0.01).any():
            result[np.abs(result) < 100 * rounding * (rounding > 0.01)] = np.nan
            # An overflow to +inf is as meaningless as NaN.
            result[result == np.inf] = np.nan
        return result

    def evaluate(
        self,
        program: Evaluable,
        values: list[Array],
        shape: tuple[int, ...] = (),
        tolerated: tuple[type[Exception], ...] = (),
    ) -> Array:
        """Run a program on rows of values, so that one bad row spoils no other.

        Its outputs are joined into ``shape``, and are NaN where a matrix or parameter is invalid,
        or the graph raises one of the ``tolerated`` errors.
        """
        count = len(values[0])
        try:
            outputs = [output.reshape(count, -1) for output in program(values, self.context)]
            joined = outputs[0] if len(outputs) == 1 else np.concatenate(outputs, axis=1)
            return joined.reshape(count, *shape)
        except CallFailed as failure:
            if isinstance(failure.error, ModelError):
                raise failure.error from None
            if failure.batch_size == count or count == 1:
                row = failure.rows[0] if count > 1 else 0
                # An Op may have code only for the compiler.
                is_ours = isinstance(failure.error, _UNIMPLEMENTED)
                raise self.failure(failure.error, values, row, is_ours) from failure.error
        except WorkersFailed as failure:
            raise failure.__cause__ from None  # type: ignore[misc]
        except Exception as error:
            if count == 1:
                if isinstance(error, (np.linalg.LinAlgError, ParameterValueError, *tolerated)):
                    return np.full((1, *shape), np.nan)
                raise self.failure(error, values, 0, may_be_ours=True) from error
        halves = (slice(count // 2), slice(count // 2, None))
        return np.concatenate(
            [self.evaluate(program, [v[h] for v in values], shape, tolerated) for h in halves]
        )

    def failure(
        self, error: BaseException, values: list[Array], row: int, may_be_ours: bool = False
    ) -> LikelihoodError:
        """Return the error for an exception at one row of values, which names those values."""
        values = [value[row : row + 1] for value in values]
        point = dict(zip(self.space.names, (value[0] for value in values), strict=False))
        point |= {v.name: value for v, value in zip(self.others, self.context, strict=True)}
        rvs = [self.model.values_to_rvs[v] for v in self.variables if self.transform(v)]
        with suppress(Exception):  # The transforms may be what raised.
            graphs = self.prepare(self.model.replace_rvs_by_values(rvs))
            if rvs and not calls_user_code(graphs):
                natural = self.program(graphs, self.extra)(values, self.context)
                point = {rv.name: value[0] for rv, value in zip(rvs, natural, strict=True)} | point
        message = (
            f"The model raised {type(error).__name__}: {error}\nat {describe(point)}.\n"
            "If the model is undefined there, return NaN or narrow the prior."
        )
        if not may_be_ours:
            return LikelihoodError(message)
        failure = _GraphFailed(message)
        failure.values = values
        return failure

    def offer_to_trace(self, x: Array) -> None:
        """Hand each `black_box` its remembered result at x, so the trace need not call it."""
        if self.fault:
            return
        self.evaluate(self._stages[-1], self.split(x[None]))
        for calls in self._stages[-1].calls:
            calls.offer_latest()

    @cached_property
    def _gradient(self) -> Evaluable | None:
        if self.space.is_integer.all() or self.noisy:
            return None
        inputs = [self.symbols[v] for v in self.variables]
        try:
            if not self.fault:
                return self.program(with_gradient(self.staged_terms(), inputs))
            sums = [self._total(stage) for stage in self.staged_terms()]
            return self.program([*sums, *derivatives(added(sums), inputs)])
        except Exception:  # Ops have many ways to say that they have no gradient.
            return None

    def value_and_gradient(self, x: Array) -> tuple[Array, Array] | None:
        """Return the log density and the gradient at each row, or None if there is no gradient.

        The gradient is zero for integers, and wherever the log density is not finite.
        """
        if self._gradient is None:
            return None
        try:
            # The user's code, and anything that an integer indexes, waits for the prior.
            is_guarded = self.is_opaque or self.space.is_integer.any()
            prior = self._through(self._stages[:-1], x) if is_guarded else np.zeros(len(x))
            return self._differentiated(self._gradient, x, prior, ())
        except _GraphFailed:
            # At a row that the prior rules out, or in the backward pass alone; or this raises.
            logp = self.log_density(x)
        if self._gradient is None:
            return logp, np.zeros(x.shape)
        return logp, self._differentiated(self._gradient, x, logp, (Exception,))[1]

    def _differentiated(
        self, program: Evaluable, x: Array, prior: Array, tolerated: tuple[type[Exception], ...]
    ) -> tuple[Array, Array]:
        allowed = self.space.holds(x) & (prior > -np.inf)
        if not (allowed.all() and len(x)):
            logp, gradient = np.where(np.isnan(prior), np.nan, -np.inf), np.zeros(x.shape)
            if allowed.any():
                found = self._differentiated(program, x[allowed], prior[allowed], tolerated)
                logp[allowed], gradient[allowed] = found
            return logp, gradient
        self.spend(len(x))
        stages = len(self._stages)
        joined = self.evaluate(program, self.space.split(x), (stages + self.space.size,), tolerated)
        logp, gradient = np.zeros(len(x)), np.require(joined[:, stages:], requirements="W")
        with np.errstate(invalid="ignore"):
            for part in joined[:, :stages].T:
                logp = np.where(logp > -np.inf, self._added(logp, part), logp)
        gradient[~np.isfinite(logp)] = 0.0
        return logp, gradient


class _GraphFailed(LikelihoodError):
    """An exception, at one row of ``values``, that may be the back end's and not the model's."""

    values: list[Array]


def report_fault(reason: str) -> str:
    """Return the message for a fallback, and log it unless this is one of PyMC's workers."""
    message = (
        f"{reason} PyMC's own function is used instead, which is correct but slower. This is a "
        "fault of pymc_rdim and not of the model: please report it."
    )
    if not multiprocessing.current_process().daemon:
        _log.warning(message)
    return message


def _contiguous(value: Any) -> Array:
    if isinstance(value, np.ndarray | np.generic) or not scipy.sparse.issparse(value):
        return np.ascontiguousarray(value)
    return np.concatenate([value.shape, value.indptr, value.indices, value.data])


def _refuse_random(terms: Mapping[Variable, Variable]) -> None:
    for factor, term in terms.items():
        if find_rng_nodes([term]):
            raise ModelError(
                f"The log density of {factor.name!r} is random, as with Minibatch or Simulator. "
                "This sampler needs the same value for the same point: use the full data, or "
                "pm.sample_smc for a Simulator."
            )


def _checked_point(default: dict[str, Array], given: Mapping[str, Any]) -> dict[str, Array]:
    point = dict(default)
    for name, value in given.items():
        if name not in default:
            raise ModelError(f"The initial point has {name!r}; its keys must be {list(default)}.")
        point[name] = np.array(value, dtype=default[name].dtype)
        if point[name].shape != default[name].shape:
            raise ModelError(
                f"The initial value of {name!r} has shape {point[name].shape}. "
                f"Give it shape {default[name].shape}."
            )
    return point
