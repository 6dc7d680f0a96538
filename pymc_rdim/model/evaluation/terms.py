"""A model's log density as graphs, with the data that it had when it was read."""

import operator
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import scipy
from pymc.pytensorf import find_rng_nodes
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_rdim.backend.graph import lower_dims, shared_inputs, without_shape_draws
from pymc_rdim.errors import ModelError
from pymc_rdim.exact.target.space import Space
from pymc_rdim.model.initial import initial_point
from pymc_rdim.model.noise import Keys, noisy_boxes, refuse_biased, refuse_step
from pymc_rdim.model.priors.kinds import is_foreign
from pymc_rdim.model.priors.tables import within_tables
from pymc_rdim.numerics import Array


class ModelTerms:
    """The terms of a model's log density that involve some of its variables.

    The parameters are those of `Target`.

    Attributes
    ----------
    written : dict
        The elementwise log density of each factor, as PyMC wrote it.
    others : list of Variable
        The other value variables in those.
    symbols : dict
        For each value variable, a plain tensor whose shape is known.
    foreign : list of Variable
        The priors that are not PyMC's own.
    noisy : list of BlackBox
        The Ops that make the density an estimate.
    keys : Keys
        Seeds them. ``extra`` holds its symbol, if the model needs that.
    """

    def __init__(
        self,
        model: pm.Model,
        variables: Sequence[Variable],
        point: Mapping[str, Any] | None,
        factors: Sequence[Variable] | None,
    ) -> None:
        self.model, self.variables = model, list(variables)
        self.is_whole = len(self.variables) == len(model.value_vars)
        terms = self._seeded(_logps(model, factors))
        is_complete = factors is not None and bool(point)
        self.point = dict(point or {}) if is_complete else _completed(model, point or {})
        self.symbols = {
            v: pt.TensorType(v.dtype, self.point[v.name].shape)(v.name) for v in model.value_vars
        }
        if not self.is_whole:
            terms = {f: t for f, t in terms.items() if set(variables) & set(ancestors([t]))}
        used = set(ancestors(terms.values()))
        self.others = [v for v in model.value_vars if v in used and v not in self.variables]
        self.space = self._space()
        self._data: list[Variable] = []
        self.watch([*terms.values(), *model.free_RVs])
        self.foreign = [f for f in terms if f in model.free_RVs and is_foreign(f)]
        self.written = terms | {
            f: within_tables(terms[f], model.rvs_to_values[f]) for f in self.foreign
        }

    def _seeded(self, terms: dict[Variable, Variable]) -> dict[Variable, Variable]:
        """Give any noisy calls their seeds, unless the model uses them in a biased way."""
        self.keys, self.noisy = Keys(), noisy_boxes(list(terms.values()))
        needs_keys = self.noisy or noisy_boxes(self.model.deterministics)
        self.extra = [self.keys.symbol] if needs_keys else []
        if not self.noisy:
            return terms
        refuse_biased(terms)
        refuse_step([] if self.is_whole else self.noisy, "a step on some of the variables")
        return dict(zip(terms, self.keys.inserted(list(terms.values())), strict=True))

    def _space(self) -> Space:
        variables = self.variables
        return Space(
            names=tuple(v.name for v in variables),
            shapes=tuple(self.point[v.name].shape for v in variables),
            dtypes=tuple(v.dtype for v in variables),
            angles=tuple(
                v.name for v in variables if getattr(self.transform(v), "name", "") == "circular"
            ),
        )

    def transform(self, variable: Variable) -> Any:
        """Return a value variable's transform, or None."""
        return self.model.rvs_to_transforms[self.model.values_to_rvs[variable]]

    def split(self, x: Array) -> list[Array]:
        """Return the values of the variables, and then of `extra`, for rows of flat vectors."""
        return self.space.split(x) + [self.keys.of(x) for _ in self.extra]

    def joined(self, values: Sequence[Array]) -> Array:
        """Undo `split`."""
        x = np.empty((len(values[0]), self.space.size))
        for where, value in zip(self.space.slices, values, strict=False):
            x[:, where] = value.reshape(x[:, where].shape)
        return x

    def watch(self, graphs: Sequence[Variable]) -> None:
        """Count the shared data behind these graphs among what makes the terms stale."""
        self._data = list(dict.fromkeys(self._data + shared_inputs(graphs)))
        self._data_digest = self.data_digest()
        self._arrays = self._held_arrays()

    def _held_arrays(self) -> list[Any]:
        return [shared.get_value(borrow=True) for shared in self._data]

    def data_digest(self) -> list[tuple[Any, int]]:
        """Return checksums of the shared data as it is now."""
        values = map(_contiguous, self._held_arrays())
        return [(value.shape, zlib.crc32(value.data)) for value in values]

    def is_stale(self, thorough: bool = True) -> bool:
        """Say whether the data has changed; only a ``thorough`` look sees a change in place."""
        if not self._data:
            return False
        arrays = self._held_arrays()
        if not thorough and all(map(operator.is_, arrays, self._arrays)):
            return False
        self._arrays = arrays
        return self.data_digest() != self._data_digest


def _logps(model: pm.Model, factors: Sequence[Variable] | None) -> dict[Variable, Variable]:
    # PyMC 5's sample_posterior_predictive leaves each observed variable listed twice.
    factors = list(dict.fromkeys(factors or model.free_RVs + model.observed_RVs + model.potentials))
    logps = map(without_shape_draws, lower_dims(model.logp(factors, sum=False)))
    terms = dict(zip(factors, logps, strict=True))
    _refuse_random(terms)
    return terms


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


def _completed(model: pm.Model, given: Mapping[str, Any]) -> dict[str, Array]:
    """Return the model's initial point, with the given values in place of its own."""
    default = initial_point(model)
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
