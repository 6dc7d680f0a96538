"""The integral of the priors, and any constant that the likelihood lacks: the evidence's divisor.

A prior has no density where its parameters are invalid, so the joint prior is conditioned on their
being valid. A likelihood's parameters condition nothing: where they are invalid the data have
probability zero, and the prior stays as it was declared.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_rdim.backend.graph import calls_user_code
from pymc_rdim.errors import ImproperPosteriorError, ModelError
from pymc_rdim.exact.proposals import Density
from pymc_rdim.exact.target.rough_prior import RoughPrior
from pymc_rdim.fit.fit import fit
from pymc_rdim.model.posterior import as_posterior
from pymc_rdim.model.priors import laws
from pymc_rdim.model.priors.kinds import is_imputed
from pymc_rdim.model.priors.rough_prior import rough_prior
from pymc_rdim.model.target import Target
from pymc_rdim.normalising import domains
from pymc_rdim.normalising.ancestral import AncestralSampler, can_be_drawn
from pymc_rdim.normalising.constants import ROUNDING_ERROR, Gap
from pymc_rdim.normalising.known import known_constant
from pymc_rdim.normalising.validity import Validity
from pymc_rdim.numerics import Array, Rng, log_sum_exp, normalise
from pymc_rdim.search.start import Start

_log = logging.getLogger("pymc.rdim")

WANTED_ERROR = 0.002  # In nats: about the error of an evidence from 4,000 draws.
MAX_ERROR = 0.05  # Past this, an estimate's error is itself in doubt.
MAX_ESTIMATED = 125  # Coordinates, past which an integral is not estimated.
BATCH, MAX_BATCHES = 20_000, 8  # Importance draws, until the wanted error is met.
LEAST_ALLOWED = 0.03  # Under this share of the prior's own draws, a fitted envelope is more exact.
TYPICAL_DRAWS = 200  # From near the posterior, where a constant must not vary.
PROBES = 4  # Values of its parameters at which an integral must be the same.
SIGMAS = 5  # Standard errors by which two estimates of it may differ.
# Draws of a prior's parents that look for invalid parameters: as many as the seconds allow.
SCREEN_DRAWS, SCREEN_SECONDS = (400, 4000), 0.02
MIN_SCREEN_ESS = 100  # With fewer, the rough prior is too rough, and an envelope is fitted.

Point = dict[str, Array]
# From a number of draws to their flat vectors and log importance weights.
Sampler = Callable[[int], tuple[Array, Array]]


class _Constant(NamedTuple):
    """One term's log integral, or why there is none, and the error of that figure."""

    value: float | Gap
    error: float = 0.0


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
    known = {rv: known_constant(model, rv, target.point) for rv in model.basic_RVs}
    # An estimate is wasted where there is no evidence to give.
    is_hopeless = any(c is Gap.IMPROPER or c is Gap.VARYING for c in known.values())
    found = {}
    for rv, constant in known.items():
        if rv not in model.free_RVs:
            found[rv] = _Constant(estimator.of_likelihood(rv, constant))
        elif not is_hopeless:
            found[rv] = estimator.of_prior(rv, constant)
        elif constant is Gap.IMPROPER or constant is Gap.VARYING:
            found[rv] = _Constant(constant)
    restricted = [rv for rv, constant in found.items() if constant.value is Gap.RESTRICTED]
    if restricted and len(_gaps(found)) == len(restricted):
        found |= estimator.conditioned(restricted, known)
    if gaps := _gaps(found):
        return PriorMass(np.nan, np.nan, {v: g for v, g in gaps.items() if g is not Gap.RESTRICTED})
    log_masses, errors = zip(*found.values(), strict=True)
    return PriorMass(float(sum(log_masses)), float(np.linalg.norm(errors)))


def _gaps(found: dict[Variable, _Constant]) -> dict[str, Gap]:
    return {rv.name: value for rv, (value, _) in found.items() if isinstance(value, Gap)}


def _ancestral_sampler(part: Target, rvs: list[Variable], rng: Rng) -> tuple[Sampler, float] | None:
    """Return the priors' own sampler, if they have one and allow enough of its draws."""
    if not all(can_be_drawn(part, rv) for rv in rvs):
        return None
    sampler = AncestralSampler(part, rvs, rng)
    try:
        _, log_weights = sampler(BATCH)
    except ValueError:  # NumPy refuses some invalid parameters.
        return None
    return (sampler, 0.0) if np.exp(log_weights).mean() > LEAST_ALLOWED else None


def _fitted_sampler(part: Target, rng: Rng) -> tuple[Sampler, float]:
    """Fit an envelope to some priors; return its sampler, and the error that no draw shows."""
    posterior = as_posterior(part)
    envelope = fit(posterior, Start.of(posterior), rng)
    posterior, report = replace(posterior, angle_centre=envelope.angle_centre), envelope.report
    error = np.hypot(report.normaliser_mcse, report.unreached_mass)
    sampler = _sampler(part, posterior.log_density, envelope.density, rng)
    return sampler, float(error) if report.search_complete else np.inf


def _sampler(
    part: Target, log_density: Callable[[Array], Array], proposal: Density | RoughPrior, rng: Rng
) -> Sampler:
    def draw(count: int) -> tuple[Array, Array]:
        x = part.space.rounded(proposal.sample(rng, count))
        return x, np.fmax(log_density(x) - proposal.log_density(x), -np.inf)

    return draw


def _columns(target: Target, x: Array) -> Point:
    return dict(zip(target.space.names, target.space.split(x), strict=True))


class _Estimator:
    """What can be learnt of a term's integral by evaluating it."""

    def __init__(self, target: Target, density: Density) -> None:
        self._target, self._density, self._model = target, density, target.model

    def of_likelihood(self, rv: Variable, constant: float | Gap) -> float | Gap:
        """Take a logp from outside PyMC as it is, unless its own ``dist`` contradicts it."""
        if constant is Gap.HANDWRITTEN:
            if any(map(laws.is_third_party, laws.nested(laws.law_of(self._model, rv)))):
                _log.info(
                    "The distribution of %r is from another package. The evidence takes its logp "
                    "as written, with whatever constant it has.",
                    rv.name,
                )
            return Gap.UNKNOWN if self._contradicts_its_dist(rv) else 0.0
        return (
            Gap.UNKNOWN if self._escapes_its_checks(rv) or constant is Gap.RESTRICTED else constant
        )

    def of_prior(self, rv: Variable, constant: float | Gap) -> _Constant:
        """Complete what is known of a prior's integral."""
        is_estimated = constant is Gap.HANDWRITTEN or constant is Gap.UNKNOWN
        found = self._given_parents(rv) if is_estimated else _Constant(constant)
        if isinstance(found.value, Gap):
            return found
        if self._escapes_its_checks(rv):
            return _Constant(Gap.UNKNOWN)
        # Missing data are part of the likelihood.
        lost = 0.0 if is_imputed(self._model, rv) else self._bound_on_invalid(rv)
        if isinstance(lost, Gap):
            return _Constant(lost)
        return _Constant(found.value, float(np.hypot(found.error, lost)))

    def conditioned(
        self, restricted: list[Variable], known: dict[Variable, float | Gap]
    ) -> dict[Variable, _Constant]:
        """Estimate the joint integral of restricted priors and those above, which they move too."""
        # A simple prior with nothing below it integrates to its constant or to zero.
        above = self._with_ancestors(
            [v for rv in restricted for v in laws.parents(self._model, rv)]
        )
        leaves = [
            rv
            for rv in restricted
            if rv not in above and not isinstance(known[rv], Gap) and self._is_all_or_nothing(rv)
        ]
        joined = [rv for rv in self._with_ancestors(restricted) if rv not in leaves]
        joint = self._integral(joined, self._target.point, leaves)
        if isinstance(joint.value, Gap):
            return dict.fromkeys(restricted, joint)
        constants = {rv: _Constant(known[rv]) for rv in leaves}
        return constants | dict.fromkeys(joined, _Constant(0.0)) | {joined[0]: joint}

    def _with_ancestors(self, rvs: list[Variable]) -> list[Variable]:
        """Return the free variables among these, and all that they depend on."""
        found = set(ancestors(rvs, blockers=self._model.observed_RVs))
        return [rv for rv in self._model.free_RVs if rv in found]

    def _is_all_or_nothing(self, rv: Variable) -> bool:
        """Say whether an invalid parameter takes all of a prior's mass; a mixture's takes some."""
        return self._model.check_bounds and not laws.parts(laws.law_of(self._model, rv))

    def _escapes_its_checks(self, rv: Variable) -> bool:
        """Say whether ``check_bounds=False`` lets the posterior reach invalid parameters."""
        model, target = self._model, self._target
        if model.check_bounds or domains.suspects(model, laws.law_of(model, rv)) is None:
            return False
        if calls_user_code([target.terms[rv]]):
            return True
        return not Validity(target, rv)(_columns(target, self._typical)).all()

    def _bound_on_invalid(self, rv: Variable) -> float | Gap:
        """Bound the probability that a prior's parameters are invalid, if that is negligible."""
        law = laws.law_of(self._model, rv)
        suspects = domains.suspects(self._model, law)
        if suspects is None:
            return 0.0
        if domains.is_recursive(law):
            return Gap.RESTRICTED
        if not suspects:  # The doubt is about fixed parameters, so one point settles it.
            return 0.0 if Validity(self._target, rv)({}).all() else Gap.RESTRICTED
        above = self._with_ancestors(suspects)
        if calls_user_code(self._target.terms[v] for v in [rv, *above]):
            return Gap.UNKNOWN
        return self._screened(rv, above)

    def _screened(self, rv: Variable, above: list[Variable]) -> float | Gap:
        """Find that bound by importance sampling from the rough prior, which needs no fit."""
        part, is_valid = self._part(above, self._target.point), Validity(self._target, rv)
        count = int(np.clip(SCREEN_SECONDS / (is_valid.cost + part.cost), *SCREEN_DRAWS))
        rng = np.random.default_rng(0)
        rough = rough_prior(part, part.space.flatten(part.point))
        x, log_weights = _sampler(part, part.log_density, rough, rng)(count)
        weights = normalise(log_weights)
        ess = 1 / float(weights @ weights)
        if not ess > MIN_SCREEN_ESS:
            return Gap.RESTRICTED
        x, weights = x[weights > 0], weights[weights > 0]
        columns = _columns(part, x)
        if laws.parts(laws.law_of(self._model, rv)):
            # A component's fault may show only at values in its own support.
            name, rows = self._model.rvs_to_values[rv].name, rng.choice(len(self._typical), len(x))
            columns[name] = _columns(self._target, self._typical)[name][rows]
        invalid = float(weights[~is_valid(columns)].sum())
        # About one effective draw's worth may have gone unseen.
        return invalid + 1 / ess if invalid < WANTED_ERROR / 2 else Gap.RESTRICTED

    def _part(self, rvs: list[Variable], point: Point) -> Target:
        values = [self._model.rvs_to_values[rv] for rv in rvs]
        return Target(self._model, values, point, factors=rvs)

    @cached_property
    def _typical(self) -> Array:
        target = self._target
        x = target.space.rounded(self._density.sample(np.random.default_rng(0), TYPICAL_DRAWS))
        return np.r_[x[target.prior_allows(x)], target.space.flatten(target.point)[None]]

    def _probes(self, rv: Variable) -> list[Point]:
        """Return a few points at which a variable's parents differ; one if it has none."""
        model = self._model
        free = [v for v in laws.parents(model, rv) if v in model.free_RVs]
        names = [model.rvs_to_values[v].name for v in free]
        columns = _columns(self._target, self._typical)
        points: dict[bytes, Point] = {}
        for row in range(len(self._typical)):
            point = {name: column[row, ...] for name, column in columns.items()}
            points.setdefault(b"".join(point[name].tobytes() for name in names), point)
        return list(points.values())[:PROBES]

    def _given_parents(self, rv: Variable) -> _Constant:
        """Estimate the log integral of a prior, if its parameters do not move it."""
        results = []
        for point in self._probes(rv):
            results.append(self._integral([rv], point))
            first, last = results[0], results[-1]
            if isinstance(last.value, Gap):
                return last
            tolerance = SIGMAS * np.hypot(first.error, last.error) + ROUNDING_ERROR
            if abs(last.value - first.value) > tolerance:
                return _Constant(Gap.VARYING)
        log_masses, errors = np.transpose(results)
        return _Constant(float(log_masses.mean()), float(np.hypot(errors.mean(), log_masses.std())))

    def _integral(
        self, rvs: list[Variable], point: Point, where_valid: Sequence[Variable] = ()
    ) -> _Constant:
        """Estimate the log integral of some priors, over where others' parameters are valid."""
        size = sum(point[self._model.rvs_to_values[rv].name].size for rv in rvs)
        is_costly = size > MAX_ESTIMATED or calls_user_code(self._target.terms[rv] for rv in rvs)
        if is_costly or any(map(self._shares_its_term, rvs)):
            return _Constant(Gap.UNKNOWN)
        try:
            part = self._part(rvs, point)
            rng = np.random.default_rng(0)
            draw, unseen_error = _ancestral_sampler(part, rvs, rng) or _fitted_sampler(part, rng)
        except ImproperPosteriorError:
            return _Constant(Gap.IMPROPER)
        except ModelError:
            return _Constant(Gap.UNKNOWN)
        checks, ratios = [Validity(self._target, rv) for rv in where_valid], np.empty(0)
        for _ in range(MAX_BATCHES):
            x, batch = draw(BATCH)
            for is_valid in checks:
                rows = np.flatnonzero(batch > -np.inf)
                batch[rows[~is_valid(_columns(part, x[rows]))]] = -np.inf
            ratios = np.r_[ratios, batch]
            log_mass = float(log_sum_exp(ratios) - np.log(len(ratios)))
            mcse = float(np.exp(ratios - log_mass).std() / np.sqrt(len(ratios)))
            if mcse < WANTED_ERROR:
                break
        mcse = float(np.hypot(mcse, unseen_error))
        return _Constant(log_mass, mcse) if mcse < MAX_ERROR else _Constant(Gap.UNKNOWN)

    def _shares_its_term(self, rv: Variable) -> bool:
        """Say whether a package draws this prior jointly with other variables, or with data.

        One of them then has the whole density, as after ``marginalize``, and the rest have zero.
        """
        drawn = [v for v in rv.owner.outputs if v in self._model.rvs_to_values]
        return laws.is_third_party(rv) and len(drawn) > 1

    def _contradicts_its_dist(self, rv: Variable) -> bool:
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
        return not np.allclose(
            written, weights * meant, rtol=ROUNDING_ERROR, atol=ROUNDING_ERROR, equal_nan=True
        )
