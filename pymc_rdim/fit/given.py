"""Envelopes and constants that come from the user or from an earlier fit."""

from dataclasses import replace

import numpy as np

from pymc_rdim.densities.conditioned import Conditioned
from pymc_rdim.densities.mixture import Density
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.densities.student.fit import fit_student
from pymc_rdim.errors import ModelError
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.fit.audit import cover, witness
from pymc_rdim.fit.candidate import Fit
from pymc_rdim.fit.envelope import Envelope
from pymc_rdim.fit.fit import frozen
from pymc_rdim.fit.forecast import UNREACHED, Plan, choose_constant
from pymc_rdim.fit.noisy import excess, unreached_mass
from pymc_rdim.fit.pool import Pool
from pymc_rdim.fit.refusals import refuse_uncovered
from pymc_rdim.numerics import Array, Rng, flattened, normalise
from pymc_rdim.reductions.emulator.density import Emulated
from pymc_rdim.reductions.latent.density import LatentGaussian, Regional
from pymc_rdim.reductions.states.density import States
from pymc_rdim.search.climb import climb
from pymc_rdim.search.modes import NEGLIGIBLE, Peak

MOST_TRIALS = 2e4  # A constant that needs more trials than this for a draw is refused.


def assess(problem: Problem, density: Density, log_c: float | None, rng: Rng) -> Envelope:
    """Check the user's own h, hear the witness on it, and choose c if they gave none."""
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
        seconds = problem.cost + density.cost, problem.effort.draw_seconds
        return choose_constant(
            ratios, normalise(pool.log_weights), pool.log_evidence, *seconds, log_c
        )

    # The question is what h cannot reach at any sensible c, not what a low c leaves to the outer
    # test.
    level = max(planned().log_c, pool.log_evidence + 1)
    if len(pool.x) > 8 and problem.size <= problem.effort.joint_size:
        least = min(30 + 4 * problem.size, len(pool.x) / 2)
        shape = fit_student(pool.x, flattened(pool.log_weights, least)[0])
        strays = witness(problem, density, level, pool, shape, False, rng).strays
        if len(strays):
            pool.add(cover(strays, shape), count // 2)
    unreached = unreached_mass(problem, density, level, pool)
    plan = replace(planned(), unreached_mass=unreached).resting_on(pool.size)
    return with_constant(frozen(Fit(problem, density, plan, pool.draws(8, rng))), log_c)


def bound(envelope: Envelope, problem: Problem) -> Envelope:
    """Give a conditional that is worked out from the model the problem's own."""
    density = envelope.density
    if isinstance(density, Emulated):
        assert problem.subjects is not None
        cheap = problem.subjects.emulated(density.emulator)
        cheap = replace(cheap, angle_centre=problem.angle_centre)
        base = bound(replace(envelope, density=density.base), cheap).density
        return replace(envelope, density=replace(density, base=base, model=cheap))
    if not isinstance(density, Conditioned):
        return envelope
    conditional = density.conditional
    if isinstance(conditional, States):
        conditional = replace(conditional, model=problem.terms)
    elif isinstance(conditional, LatentGaussian):
        conditional = replace(conditional, model=problem.split_at(density.shared))
    elif isinstance(conditional, Regional):
        model = problem.split_at(density.shared)
        conditional = replace(
            conditional, parts=tuple(replace(p, model=model) for p in conditional.parts)
        )
    return replace(envelope, density=replace(density, conditional=conditional))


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


def reveals_mass(problem: Problem, envelope: Envelope, hint: Array) -> bool:
    """Say whether climbing from a point leads to mass that the envelope does not reach."""
    level = envelope.landmarks[:, -1].min() - 2

    def log_weight(x: Array, logp: Array) -> Array:
        x = problem.space.wrapped(x, envelope.angle_centre)
        return logp - envelope.density.log_density(x) - envelope.log_c

    x, logp = hint[None], problem.log_density(hint[None])
    if not np.isfinite(logp[0]):
        return False
    if problem.is_noisy:
        x = problem.space.wrapped(x, envelope.angle_centre)
        logp = excess(problem, envelope.density, x) + envelope.density.log_density(x)
    elif not problem.space.is_integer.any() and problem.size <= problem.effort.joint_size:
        frame = np.diag(0.1 * problem.reference.scale)
        end = climb(problem, x, logp, frame, lambda x, h: (h > level) & (log_weight(x, h) < 1))
        x, logp = end.x, end.logp
        if end.regular[0]:
            peak = Peak(logp[0], StudentT.from_frame(x[0], end.frame[0], 10), True)
            level = -np.inf if peak.log_mass > envelope.report.log_evidence - NEGLIGIBLE else np.inf
    return bool(logp[0] > level - 10 and log_weight(x, logp)[0] > np.log(UNREACHED))
