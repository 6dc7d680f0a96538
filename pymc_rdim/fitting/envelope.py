"""The entry points of the fit: each turns a problem into a frozen envelope."""

from dataclasses import replace

import numpy as np

from pymc_rdim.envelopes.density import Density
from pymc_rdim.envelopes.envelope import Envelope, FitReport
from pymc_rdim.envelopes.student import StudentT
from pymc_rdim.errors import ModelError
from pymc_rdim.fitting.audit import cover, find_suspects
from pymc_rdim.fitting.checks import refuse_uncovered
from pymc_rdim.fitting.climb import climb
from pymc_rdim.fitting.constant import UNREACHED, Plan, choose_constant
from pymc_rdim.fitting.field import fit_field
from pymc_rdim.fitting.fit import fit_joint
from pymc_rdim.fitting.groups import find_groups
from pymc_rdim.fitting.hierarchy import fit_hierarchy
from pymc_rdim.fitting.integrators import Enumerator, NormalMatcher
from pymc_rdim.fitting.pool import Pool
from pymc_rdim.fitting.problem import Problem
from pymc_rdim.fitting.refine import DRAW_SECONDS, Refinement
from pymc_rdim.fitting.search import NEGLIGIBLE, Peak, finite_points
from pymc_rdim.fitting.students import fit_student
from pymc_rdim.numerics import Array, Rng, flattened, normalise, resample

SMALL_SIZE = 24
MAX_JOINT_SIZE = 250  # More coordinates than this need groups that are independent.
POOR_TIME = 3.0  # Past this autocorrelation time, the chain is cycled with a random walk.
MOST_TRIALS = 2e4  # A constant that needs more trials than this for a draw is refused.


def fit(problem: Problem, rng: Rng) -> Envelope:
    """Fit an envelope, using the model's hierarchy if it has one."""
    grouped = None
    is_large = problem.size > MAX_JOINT_SIZE
    # A small model needs its groups only for the funnel that a prior with unknown parameters makes.
    has_use = problem.size > SMALL_SIZE or problem.is_nested
    if is_large or (has_use and problem.cost < 1e-2):
        x, logp = finite_points(problem, rng)
        start = x[0] if np.isfinite(logp[0]) else x[logp.argmax()]
        if (groups := find_groups(problem, start, rng)) is not None:
            is_discrete = problem.space.is_integer[groups.members].any()
            integrator = Enumerator(groups) if is_discrete else NormalMatcher(groups, start)
            grouped = fit_hierarchy(integrator, rng)
    if grouped is None and is_large:
        raise ModelError(
            f"The model has {problem.size:,} coordinates that do not fall into independent groups; "
            f"one envelope can cover about 100, and the limit is {MAX_JOINT_SIZE}. If the model is "
            "differentiable, use NUTS (plain pm.sample()). Otherwise give this step some of the "
            "variables, and leave the rest to other steps."
        )
    if grouped is None or (not is_large and _rank(grouped.plan)[0] > 0):
        refinement, plan = fit_joint(
            problem,
            rng,
            structured=lambda first: grouped.density if grouped else fit_field(first, rng),
        )
        if grouped is None or _rank(plan) < _rank(grouped.plan):
            density, plan, error = refinement.screen(plan)
            envelope = _frozen(refinement.problem, density, plan, refinement.pool, refinement)
            return replace(envelope, report=replace(envelope.report, normaliser_mcse=error))
    centre = np.zeros(problem.size)
    if grouped.marginal is not None:
        centre[grouped.density.shared] = grouped.marginal.problem.angle_centre
    problem = replace(problem, angle_centre=centre)
    return _frozen(problem, grouped.density, grouped.plan, grouped.pool, grouped.marginal)


def _rank(plan: Plan) -> tuple[float, float]:
    """Order plans by what they miss, beyond a trace, and then by speed."""
    is_slow = plan.autocorrelation_time > POOR_TIME
    return max(plan.unreached_mass - 1e-3, 0) + 1e-3 * is_slow, plan.seconds


def _is_poor(plan: Plan) -> bool:
    return plan.autocorrelation_time > POOR_TIME or plan.unreached_mass > 0.005


def _frozen(
    problem: Problem, density: Density, plan: Plan, pool: Pool, search: Refinement | None
) -> Envelope:
    rows = resample(normalise(pool.log_weights), 3, np.random.default_rng(0))
    walk = None
    if _is_poor(plan) and problem.size <= MAX_JOINT_SIZE and search is not None:
        is_joint = search.problem.size == problem.size
        bulk = search.bulk if is_joint else _bulk_of(pool)
        walk = 2.38 / np.sqrt(problem.size) * bulk.factor
    report = FitReport(
        evaluations=0,
        modes=search.modes if search else 1,
        search_complete=search is None or search.search_complete,
        log_evidence=pool.log_evidence,
        trials_per_draw=plan.trials,
        autocorrelation_time=plan.autocorrelation_time,
        # A handful of effective trials cannot vouch for anything.
        unreached_mass=max(plan.unreached_mass, 1 / pool.size if pool.size < 30 else 0.0),
    )
    centre = np.zeros(problem.size) if problem.angle_centre is None else problem.angle_centre
    landmarks = np.column_stack([pool.x[rows], pool.logp[rows]])
    return Envelope(problem.space, density, plan.log_c, report, centre, walk, landmarks)


def _bulk_of(pool: Pool) -> StudentT:
    least = min(30 + 4 * pool.x.shape[1], len(pool.x) / 2)
    return fit_student(pool.x, flattened(pool.log_weights, least)[0])


def assess(problem: Problem, density: Density, log_c: float | None, rng: Rng) -> Envelope:
    """Check and audit the user's own h, and choose c if they gave none."""
    refuse_uncovered(problem, density, rng)
    pool = Pool(problem, rng)
    count = problem.affordable(0.05, 200, min(20_000, 2e6 / problem.size))
    if not any(pool.add(density, count) for _ in range(5)):
        raise ModelError(
            f"None of {5 * count:,} trials from the envelope has positive density, so the inner "
            "loop would keep nothing. Move the envelope to where the posterior is, or leave "
            "envelope= out."
        )

    def planned() -> Plan:
        ratios = pool.logp - pool.log_density(density)
        seconds, weights = problem.cost + density.cost, normalise(pool.log_weights)
        return choose_constant(ratios, weights, pool.log_evidence, seconds, DRAW_SECONDS, log_c)

    # The audit asks what h cannot reach at any sensible c, not what a low c leaves to the outer
    # test.
    level = max(planned().log_c, pool.log_evidence + 1)
    if len(pool.x) > 8 and len(
        suspects := find_suspects(problem, density, level, pool, False, rng)
    ):
        pool.add(cover(suspects, _bulk_of(pool)), count // 2)
    plan = planned()
    excess = pool.logp - pool.log_density(density) - level
    plan = replace(
        plan, unreached_mass=float(normalise(pool.log_weights) @ (excess > np.log(UNREACHED)))
    )
    return with_constant(_frozen(problem, density, plan, pool, None), log_c)


def with_constant(envelope: Envelope, log_c: float | None) -> Envelope:
    """Put the user's constant on an envelope, unless the inner loop would then keep nothing."""
    if log_c is None:
        return envelope
    report = envelope.report
    excess = log_c - report.log_evidence
    if excess > np.log(MOST_TRIALS):
        raise ModelError(
            f"With log_c={log_c:.6g} the inner loop would keep almost nothing: a draw takes about "
            f"10^{excess / np.log(10):.0f} trials. log_c is on the scale of the model's joint "
            f"density; use about {report.log_evidence + 1:.6g}, or leave it out."
        )
    if log_c != envelope.log_c:
        report = replace(report, trials_per_draw=float(max(1.0, np.exp(excess))))
    return replace(envelope, log_c=log_c, report=report)


def fits_target(problem: Problem, envelope: Envelope) -> bool:
    """Say whether the density is still what it was when the envelope was fitted."""
    logps = problem.log_density(envelope.landmarks[:, :-1])
    tolerance = 1e3 * problem.space.resolution
    return bool(np.allclose(logps, envelope.landmarks[:, -1], rtol=tolerance, atol=1e-3))


def reveals_mass(problem: Problem, envelope: Envelope, hint: Array) -> bool:
    """Say whether climbing from a point leads to mass that the envelope does not reach."""
    level = envelope.landmarks[:, -1].min() - 2

    def log_weight(x: Array, logp: Array) -> Array:
        x = problem.space.wrapped(x, envelope.angle_centre)
        return logp - envelope.density.log_density(x) - envelope.log_c

    x, logp = hint[None], problem.log_density(hint[None])
    if not np.isfinite(logp[0]):
        return False
    if not problem.space.is_integer.any() and problem.size <= MAX_JOINT_SIZE:
        frame = np.diag(0.1 * problem.reference.scale)
        end = climb(problem, x, logp, frame, lambda x, h: (h > level) & (log_weight(x, h) < 1))
        x, logp = end.x, end.logp
        if end.regular[0]:
            peak = Peak(logp[0], StudentT.from_frame(x[0], end.frame[0], 10), True)
            level = -np.inf if peak.log_mass > envelope.report.log_evidence - NEGLIGIBLE else np.inf
    return bool(logp[0] > level - 10 and log_weight(x, logp)[0] > np.log(UNREACHED))
