"""The user's own envelope, from PyMC or SciPy distributions, as a density on flat vectors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_rdim.backend.graph import prepare
from pymc_rdim.backend.program import Program
from pymc_rdim.errors import ModelError
from pymc_rdim.model.draws import drawer, shape_of
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array, Rng


class _FromPyMC:
    def __init__(self, target: Target, name: str, dist: Variable, shape: tuple[int, ...]) -> None:
        if set(ancestors([dist])) & {*target.model.basic_RVs, *target.model.value_vars}:
            raise ModelError(
                f"The envelope for {name!r} is, or depends on, a variable of the model. It must be "
                "fixed: use a distribution such as pm.StudentT.dist(nu=4, mu=0, sigma=1)."
            )
        own_shape = shape_of(dist)
        if own_shape != shape:
            core = len(own_shape) - getattr(dist.owner.op, "ndim_supp", 0)
            _require_shape(name, own_shape, shape, own_shape[core:])
            dist = change_dist_size(dist, shape[: len(shape) - len(own_shape) + core])
        self.is_discrete = not dist.dtype.startswith("float")
        self.sample = drawer(dist)
        value = pt.tensor(dtype=dist.dtype, shape=shape)
        (logp,) = prepare([pm.logp(dist, value).sum()], {})
        self._program, self._dtype = Program([value], [logp], target.evaluator), dist.dtype

    def log_density(self, values: Array) -> Array:
        return self._program([values.astype(self._dtype)])[0]


class _FromSciPy:
    def __init__(self, name: str, dist: Any, shape: tuple[int, ...]) -> None:
        self._dist, self._shape = dist, shape
        self.is_discrete = not hasattr(dist, "logpdf")
        self._is_joint = not hasattr(dist, "dist")
        one = np.shape(dist.rvs(random_state=0))
        if not self._is_joint:
            _require_shape(name, one, shape, ())
        elif np.prod(one) != np.prod(shape):
            _require_shape(name, one, shape, (-1,))

    def sample(self, rng: Rng, size: int) -> Array:
        wanted = size if self._is_joint else (size, *self._shape)
        return self._dist.rvs(size=wanted, random_state=rng).reshape(size, *self._shape)

    def log_density(self, values: Array) -> Array:
        function = self._dist.logpmf if self.is_discrete else self._dist.logpdf
        if not self._is_joint:
            return function(values).reshape(len(values), -1).sum(axis=1)
        result, rows = np.full(len(values), -np.inf), values.reshape(len(values), -1)
        valid = np.isfinite(rows).all(axis=1)
        # SciPy's Dirichlet alone takes its points in columns, and raises on the boundary.
        in_columns = "dirichlet" in type(self._dist).__name__
        valid &= (rows > 0).all(axis=1) | (not in_columns)
        if valid.any():
            result[valid] = function(rows[valid].T if in_columns else rows[valid])
        return result


def _require_shape(
    name: str, own: tuple[int, ...], shape: tuple[int, ...], core: tuple[int, ...]
) -> None:
    pairs = zip(own[::-1], shape[::-1], strict=False)
    fits = len(own) <= len(shape) and all(a in (1, b) for a, b in pairs)
    if not fits or shape[len(shape) - len(core) :] != core:
        raise ModelError(
            f"The envelope for {name!r} has shape {own}, but {name!r} has shape {shape}. "
            "Give it that shape, or one that broadcasts to it."
        )


class _Factor:
    """The envelope of one variable, carried to its transformed space if given in its own."""

    def __init__(self, target: Target, variable: Variable, name: str, dist: Any) -> None:
        self._target, rv = target, target.model.values_to_rvs[variable]
        self.index = target.variables.index(variable)
        self._transform = target.transform(variable) if name != variable.name else None
        shape = target.space.shapes[self.index]
        if self._transform is not None:
            parameters = target.model.replace_rvs_by_values(list(rv.owner.inputs))
            natural = self._transform.backward(variable, *parameters)
            log_jacobian = self._transform.log_jac_det(variable, *parameters).sum()
            self._backward = target.program(target.prepare([natural, log_jacobian]))
            start = target.space.split(target.space.flatten(target.point)[None])
            shape = self._backward(start, target.context)[0].shape[1:]
            draw = pt.tensor(dtype=rv.dtype, shape=shape)
            forward = target.prepare([self._transform.forward(draw, *parameters)])
            self._forward = target.program(forward, extra=[draw])
        self.dist: _FromPyMC | _FromSciPy
        if isinstance(dist, Variable) and dist.owner is not None:
            self.dist = _FromPyMC(target, name, dist, shape)
        elif hasattr(dist, "rvs") and not callable(dist):
            self.dist = _FromSciPy(name, dist, shape)
        else:
            raise TypeError(
                f"The envelope for {name!r} must be a PyMC .dist() or a frozen SciPy distribution, "
                f"such as scipy.stats.t(4, 0, 1), not {dist!r}."
            )
        if self.dist.is_discrete == variable.dtype.startswith("float"):
            kind = "continuous" if self.dist.is_discrete else "discrete"
            raise ModelError(f"{name!r} is {kind}, so its envelope must be {kind} too.")

    def fill(self, rng: Rng, x: Array) -> None:
        target, draws = self._target, self.dist.sample(rng, len(x))
        where = target.space.slices[self.index]
        if self._transform is None:
            jitter = rng.uniform(-0.5, 0.5, draws.shape) if self.dist.is_discrete else 0
            x[:, where] = (draws + jitter).reshape(len(x), -1)
            return
        values = self._forward([*target.space.split(x), draws], target.context)[0]
        x[:, where] = values.reshape(len(x), -1)
        # A draw outside the variable's own space is a trial with zero density.
        back = self._backward(target.space.split(x), target.context)[0]
        x[~np.isclose(back, draws, rtol=1e-4, atol=1e-6).reshape(len(x), -1).all(axis=1)] = np.nan

    def log_density(self, values: list[Array]) -> Array:
        if self._transform is None:
            return self.dist.log_density(values[self.index])
        natural, log_jacobian = self._backward(values, self._target.context)
        return self.dist.log_density(natural) + log_jacobian


class GivenDensity:
    """A product of the user's distributions, one for each variable."""

    def __init__(self, target: Target, envelope: Any) -> None:
        self._space = target.space
        rvs = [target.model.values_to_rvs[variable] for variable in target.variables]
        names = [rv.name for rv in rvs]
        if not isinstance(envelope, Mapping):
            if len(rvs) > 1:
                raise ModelError(
                    f"One distribution cannot be the envelope of {names}. Pass a dict with a "
                    "distribution for each name."
                )
            envelope = {names[0]: envelope}
        given = {getattr(key, "name", key): dist for key, dist in envelope.items()}
        if unknown := set(given) - {*names, *self._space.names}:
            raise ModelError(
                f"The envelope names {sorted(unknown)}, which this step does not sample. "
                f"Its keys must be among {list(dict.fromkeys([*names, *self._space.names]))}."
            )
        self._factors = []
        for rv, variable in zip(rvs, target.variables, strict=True):
            keys = sorted({rv.name, variable.name} & set(given))
            if len(keys) != 1:
                raise ModelError(
                    f"The envelope has {len(keys)} entries for {rv.name!r}. Give exactly one, or "
                    "leave envelope= out to have it fitted."
                )
            self._factors.append(_Factor(target, variable, keys[0], given[keys[0]]))

    @property
    def cost(self) -> float:
        """A rough count of seconds to evaluate one point."""
        return 1e-7 * self._space.size

    def sample(self, rng: Rng, size: int) -> Array:
        """Return independent draws; a row is NaN if it fell outside a variable's own space."""
        x = np.zeros((size, self._space.size))
        with np.errstate(all="ignore"):
            for factor in self._factors:
                factor.fill(rng, x)
        return x

    def log_density(self, x: Array) -> Array:
        """Return the log density of each row."""
        if not len(x):
            return np.empty(0)
        values = self._space.split(x)
        with np.errstate(all="ignore"):
            return np.sum(
                [factor.log_density(values) for factor in self._factors], axis=0, dtype=float
            )
