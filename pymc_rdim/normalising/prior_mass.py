"""The integral of the joint density over variables and data, which the evidence is divided by."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_rdim.backend.graph import calls_user_code
from pymc_rdim.densities.mixture import Density
from pymc_rdim.errors import ImproperPosteriorError, ModelError
from pymc_rdim.fit.fit import fit
from pymc_rdim.model.posterior import as_problem
from pymc_rdim.model.priors import laws
from pymc_rdim.model.priors.laws import fixed_value, kind
from pymc_rdim.model.target import Target
from pymc_rdim.normalising.constants import CONSTRAINED, Gap, log_constant
from pymc_rdim.normalising.support_mass import is_default, log_in_dtype, log_reach, steps_of
from pymc_rdim.numerics import Array, log_sum_exp

WANTED_ERROR = 0.002
MAX_ERROR = 0.05
MAX_ESTIMATED = 125  # Coordinates, past which an integral is not estimated.
PROBES = 4  # Values of its parameters at which an integral must be the same.

Point = dict[str, Array]


@dataclass(frozen=True)
class PriorMass:
    """The log of the integral and its Monte Carlo error; NaN if some variables have ``gaps``."""

    log_mass: float = 0.0
    mcse: float = 0.0
    gaps: dict[str, Gap] = field(default_factory=dict)


def prior_mass(target: Target, density: Density) -> PriorMass:
    """Find the integral: in closed form where one is known, otherwise by importance sampling.

    ``density`` is roughly the posterior, which is where a constant must not vary.
    """
    model, estimator = target.model, _Estimator(target, density)
    found = {rv: known_constant(model, rv, target.point) for rv in model.basic_RVs}
    errors = {}
    # An estimate is wasted where there is no evidence to give.
    is_hopeless = any(c is Gap.IMPROPER or c is Gap.VARYING for c in found.values())
    for rv, constant in found.items():
        if rv not in model.free_RVs:
            found[rv] = _as_likelihood(rv, constant, estimator)
        elif constant is Gap.HANDWRITTEN or constant is Gap.UNKNOWN:
            found[rv], errors[rv] = (0.0, 0.0) if is_hopeless else estimator.given_parents(rv)
    restricted = [rv for rv, constant in found.items() if constant is Gap.RESTRICTED]
    gaps = {rv: c for rv, c in found.items() if isinstance(c, Gap) and rv not in restricted}
    if restricted and not gaps:
        # A restriction conditions the joint prior, so it bears on the variables above it too.
        above = set(ancestors(restricted, blockers=model.observed_RVs))
        involved = [rv for rv in model.free_RVs if rv in above]
        joint, error = estimator.integral(involved, target.point)
        gaps = dict.fromkeys(restricted, joint) if isinstance(joint, Gap) else {}
        found |= dict.fromkeys(involved, 0.0) | {restricted[0]: joint}
        errors |= dict.fromkeys(involved, 0.0) | {restricted[0]: error}
    if gaps:
        return PriorMass(np.nan, np.nan, {rv.name: gap for rv, gap in gaps.items()})
    return PriorMass(float(sum(found.values())), float(np.linalg.norm(list(errors.values()))))


def known_constant(model: pm.Model, rv: Variable, point: Point) -> float | Gap:
    """Return the log integral of a variable's term over the values that it can take."""
    law, value = laws.law_of(model, rv), model.rvs_to_values[rv]
    steps, is_free = steps_of(model.rvs_to_transforms.get(rv)), rv in model.free_RVs
    shape = point[value.name].shape if is_free else np.shape(fixed_value(value))
    bare = laws.unwrapped(law)
    if kind(law) == "MinibatchRandomVariable":
        bare, *totals = law.owner.inputs
        sizes = [(fixed_value(t), n) for t, n in zip(totals, shape or [1], strict=False)]
        if any(total is not None and total != n for total, n in sizes):
            return Gap.UNKNOWN
    elif kind(law) == "PartialObservedRV":
        bare, mask = law.owner.inputs
        # PyMC gives a multivariate density whole to the observed part.
        if bare.owner.op.ndim_supp:
            if is_free:
                return 0.0
            shape = np.shape(fixed_value(mask))
    constant = log_constant(bare)
    if isinstance(constant, Gap):
        return Gap.UNKNOWN if constant is Gap.IMPROPER and not is_free else constant
    if constant:
        constant *= prod(shape[: bare.ndim - bare.owner.op.ndim_supp])
    is_constrained = any(kind(part) in CONSTRAINED for part in laws.nested(law))
    if not is_free:
        is_cut = is_constrained and kind(law) == "PartialObservedRV"
        return Gap.UNKNOWN if steps or is_cut else constant
    if is_constrained:
        is_on_surface = len(steps) == 1 and is_default(steps[0], bare)
        return constant if is_on_surface else Gap.UNKNOWN
    is_real = rv.dtype.startswith("float")
    reach = log_reach(law, shape, steps) if is_real or steps else log_in_dtype(bare, shape)
    return Gap.RESTRICTED if reach is None else constant + reach


def _as_likelihood(rv: Variable, constant: float | Gap, estimator: "_Estimator") -> float | Gap:
    """Take a logp that the user wrote for data as it is, unless its own ``dist`` contradicts it."""
    if constant is Gap.HANDWRITTEN:
        return Gap.UNKNOWN if estimator.contradicts_its_dist(rv) else 0.0
    return Gap.UNKNOWN if constant is Gap.RESTRICTED else constant


class _Estimator:
    """What can be learnt of a term's integral by evaluating it."""

    def __init__(self, target: Target, density: Density) -> None:
        self._target, self._density, self._model = target, density, target.model

    @cached_property
    def _typical(self) -> Array:
        target = self._target
        x = target.space.rounded(self._density.sample(np.random.default_rng(0), 200))
        return np.r_[x[target.prior_allows(x)], target.space.flatten(target.point)[None]]

    def _probes(self, rv: Variable) -> list[Point]:
        """Return a few points at which a variable's parents differ; one if it has none."""
        model, space = self._model, self._target.space
        free = [v for v in laws.parents(model, rv) if v in model.free_RVs]
        names = [model.rvs_to_values[v].name for v in free]
        columns = dict(zip(space.names, space.split(self._typical), strict=True))
        points: dict[bytes, Point] = {}
        for row in range(len(self._typical)):
            point = {name: column[row, ...] for name, column in columns.items()}
            points.setdefault(b"".join(point[name].tobytes() for name in names), point)
        return list(points.values())[:PROBES]

    def given_parents(self, rv: Variable) -> tuple[float | Gap, float]:
        """Estimate the log integral of a prior and its error, if its parameters do not move it."""
        results = []
        for point in self._probes(rv):
            results.append(self.integral([rv], point))
            (first, first_error), (last, error) = results[0], results[-1]
            if isinstance(last, Gap):
                return last, 0.0
            if abs(last - first) > 5 * np.hypot(first_error, error) + 1e-6:
                return Gap.VARYING, 0.0
        log_masses, errors = np.transpose(results)
        return float(log_masses.mean()), float(np.hypot(errors.mean(), log_masses.std()))

    def integral(self, rvs: list[Variable], point: Point) -> tuple[float | Gap, float]:
        """Estimate the log integral of some variables' priors, and its error."""
        values = [self._model.rvs_to_values[rv] for rv in rvs]
        is_large = sum(point[v.name].size for v in values) > MAX_ESTIMATED
        if is_large or calls_user_code(self._target.terms[rv] for rv in rvs):
            return Gap.UNKNOWN, 0.0
        rng = np.random.default_rng(0)
        try:
            problem = as_problem(Target(self._model, values, point, factors=rvs))
            envelope = fit(problem, rng)
        except ImproperPosteriorError:
            return Gap.IMPROPER, 0.0
        except ModelError:
            return Gap.UNKNOWN, 0.0
        problem, ratios = replace(problem, angle_centre=envelope.angle_centre), np.empty(0)
        for _ in range(8):
            x = problem.space.rounded(envelope.density.sample(rng, 20_000))
            batch = problem.log_density(x) - envelope.density.log_density(x)
            ratios = np.r_[ratios, np.fmax(batch, -np.inf)]
            log_mass = float(log_sum_exp(ratios) - np.log(len(ratios)))
            mcse = float(np.exp(ratios - log_mass).std() / np.sqrt(len(ratios)))
            if mcse < WANTED_ERROR:
                break
        report = envelope.report
        mcse = float(np.linalg.norm([mcse, report.normaliser_mcse, report.unreached_mass]))
        return (log_mass, mcse) if mcse < MAX_ERROR and report.search_complete else (Gap.UNKNOWN, 0)

    def contradicts_its_dist(self, rv: Variable) -> bool:
        """Say whether an observed ``CustomDist``'s logp is not its ``dist``'s, up to weights."""
        target, model = self._target, self._model
        is_symbolic = laws.has_own_logp(rv) and hasattr(rv.owner.op, "inner_outputs")
        if not is_symbolic or calls_user_code([target.terms[rv]]):
            return False
        inputs: Any = model.replace_rvs_by_values(rv.owner.inputs)
        try:
            draw = laws.inside(rv.owner.op.make_node(*inputs).outputs[rv.index])
            derived = pm.logp(draw, model.rvs_to_values[rv], warn_rvs=False)
        except (NotImplementedError, RuntimeError, ValueError):
            return False
        x = np.array([target.space.flatten(point) for point in self._probes(rv)])
        program = target.program([target.terms[rv], *target.prepare([derived])])
        written, meant = (v.reshape(len(x), -1) for v in program(target.space.split(x), []))
        if written.shape != meant.shape:
            written, meant = written.sum(axis=1), meant.sum(axis=1)
        # A weight counts an observation that many times, so it is the same at every point.
        weights = written[0] / meant[0] if len(x) > 1 else 1.0
        weights = np.where(np.isfinite(weights), weights, 1.0)
        return not np.allclose(written, weights * meant, rtol=1e-5, atol=1e-5, equal_nan=True)
