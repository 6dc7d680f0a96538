"""The user's own envelope, from PyMC or SciPy distributions, as a density on flat vectors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_rdim.backend.graph import is_float
from pymc_rdim.errors import ModelError
from pymc_rdim.exact.proposals import Density
from pymc_rdim.model.draws import drawer, shape_of
from pymc_rdim.model.evaluation.fallbacks import Checked
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array, Rng

PROBES = 256  # Draws among which some are chosen, to compare the batched graphs with PyMC's.
CHECKED = 12  # Of those, evenly spaced in the order of their values, so the extremes are included.
STRETCH = 3  # The tails are probed this many times as far from the centre.
ROUND_TRIP = 1e-4, 1e-6  # A transform and its inverse cancel within this share, and this amount.


def _results(
    program: Checked, values: list[Array], context: list[Array], is_probe: bool
) -> list[Array]:
    """Evaluate a program; for probes, first compare it with PyMC over the range of its results."""
    results = program(values, context)
    if not is_probe:
        return results
    order = np.argsort(results[0].reshape(len(values[0]), -1).sum(axis=1))
    spaced = order[np.linspace(0, len(order) - 1, CHECKED).astype(int)]
    return results if program.passes(values, results, [0, *spaced]) else program(values, context)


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
        self.is_discrete = not is_float(dist)
        self.sample = drawer(dist)
        value = pt.tensor(dtype=dist.dtype, shape=shape)
        logp = {f"the envelope's log density for {name!r}": pm.logp(dist, value).sum()}
        self.program, self.dtype = Checked(target, "envelope", logp, [value]), dist.dtype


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
            graphs = {repr(name): natural, f"the Jacobian of {name!r}": log_jacobian}
            self._backward = Checked(target, "transform", graphs)
            start = target.space.split(target.space.flatten(target.point)[None])
            shape = self._backward(start, target.context)[0].shape[1:]
            draw = pt.tensor(dtype=rv.dtype, shape=shape)
            forward = {repr(variable.name): self._transform.forward(draw, *parameters)}
            self._forward = Checked(target, "transform", forward, [draw])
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
        if self.dist.is_discrete == is_float(variable):
            kind = "continuous" if self.dist.is_discrete else "discrete"
            raise ModelError(f"{name!r} is {kind}, so its envelope must be {kind} too.")

    def fill(self, rng: Rng, x: Array, is_probe: bool) -> None:
        target, draws = self._target, self.dist.sample(rng, len(x))
        where = target.space.slices[self.index]
        if self._transform is None:
            jitter = rng.uniform(-0.5, 0.5, draws.shape) if self.dist.is_discrete else 0
            x[:, where] = (draws + jitter).reshape(len(x), -1)
            return
        given = [*target.space.split(x), draws]
        (values,) = _results(self._forward, given, target.context, is_probe)
        x[:, where] = values.reshape(len(x), -1)
        # A draw outside the variable's own space is a trial with zero density.
        back, _ = _results(self._backward, target.space.split(x), target.context, is_probe)
        x[~np.isclose(back, draws, *ROUND_TRIP).reshape(len(x), -1).all(axis=1)] = np.nan

    def log_density(self, values: list[Array], is_probe: bool) -> Array:
        context = self._target.context
        natural, log_jacobian = values[self.index], np.zeros(())
        if self._transform is not None:
            natural, log_jacobian = _results(self._backward, values, context, is_probe)
        if isinstance(self.dist, _FromSciPy):
            return self.dist.log_density(natural) + log_jacobian
        given = [*values, natural.astype(self.dist.dtype)]
        return _results(self.dist.program, given, context, is_probe)[0] + log_jacobian


class GivenDensity(Density):
    """A product of the user's distributions, one for each variable."""

    kind = "given"

    def __init__(self, target: Target, envelope: Any) -> None:
        self._space, self._start = target.space, target.space.flatten(target.point)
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
        self._crosscheck()

    def _crosscheck(self) -> None:
        """Compare with PyMC at the start, at draws and beyond them, before anything relies on h."""
        x = self._drawn(np.random.default_rng(0), PROBES, is_probe=True)
        x = np.vstack([self._start, x[np.isfinite(x).all(axis=1)]])
        centre = np.median(x, axis=0)
        for probes in (x, centre + STRETCH * (x - centre)):
            self._log_density(probes, is_probe=True)

    @property
    def cost(self) -> float:
        """A rough count of seconds to evaluate one point."""
        return 1e-7 * self._space.size

    @property
    def reads_model(self) -> bool:
        """It may be in a variable's own space, whose bounds move with the others."""
        return True

    def sample(self, rng: Rng, size: int) -> Array:
        """Return independent draws; a row is NaN if it fell outside a variable's own space."""
        return self._drawn(rng, size, is_probe=False)

    def _drawn(self, rng: Rng, size: int, is_probe: bool) -> Array:
        x = np.tile(self._start, (size, 1))
        with np.errstate(all="ignore"):
            for factor in self._factors:
                factor.fill(rng, x, is_probe)
        return x

    def log_density(self, x: Array) -> Array:
        """Return the log density of each row."""
        return self._log_density(x, is_probe=False) if len(x) else np.empty(0)

    def _log_density(self, x: Array, is_probe: bool) -> Array:
        values = self._space.split(x)
        with np.errstate(all="ignore"):
            parts = [factor.log_density(values, is_probe) for factor in self._factors]
            return np.sum(parts, axis=0, dtype=float)
