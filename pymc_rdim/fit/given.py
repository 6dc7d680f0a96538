"""Envelopes, constants and starting points that come from the user."""

from dataclasses import replace

import numpy as np

from pymc_rdim.budgets import DRAW_SECONDS, JOINT_SIZE, Allowance
from pymc_rdim.densities.pool import Pool
from pymc_rdim.densities.student.fit import fit_student
from pymc_rdim.errors import ModelError
from pymc_rdim.exact.proposals import Density
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.fit.envelope import LANDMARKS, Envelope
from pymc_rdim.learning.audit import audit, plan_from_pool, without_luck
from pymc_rdim.learning.candidate import Candidate
from pymc_rdim.learning.forecast import Forecast, Pricing, Visits, choose_constant
from pymc_rdim.learning.refine import patch_around
from pymc_rdim.numerics import Rng, flattened, normalise
from pymc_rdim.search.refusals import refuse_uncovered
from pymc_rdim.search.start import SearchReport

MOST_TRIALS = 2e4  # A constant that needs more trials than this for a draw is refused.
TRIALS, TRIAL_FLOATS, ATTEMPTS = Allowance(0.05, 200, 20_000), 2e6, 5
LEAST_AUDITED = 9  # Trials with positive density, to start walkers from.
BASE_SHAPED, SHAPED_PER_COORDINATE = 30, 4  # Effective trials, to fit those walkers' frame to.


def assess(posterior: Posterior, density: Density, log_c: float | None, rng: Rng) -> Envelope:
    """Check and audit the user's own h, and choose c if they gave none."""
    refuse_uncovered(posterior, density, rng)
    pool, proposal = Pool(posterior, rng), density.proposal(posterior)
    count = max(TRIALS.least, min(TRIALS.at(posterior.cost), int(TRIAL_FLOATS / posterior.size)))
    if not any(pool.add(density, int(count)) for _ in range(ATTEMPTS)):
        raise ModelError(
            f"None of {ATTEMPTS * count:,.0f} trials from the envelope has positive density, "
            "so the inner loop would keep nothing. Move the envelope to where the posterior is, "
            "or leave envelope= out."
        )

    def trials() -> Visits:
        return Visits(pool.x, pool.logp - pool.log_density(density), normalise(pool.log_weights))

    def forecast() -> Forecast:
        pricing = Pricing(posterior.cost + density.cost, DRAW_SECONDS)
        return choose_constant(trials(), pool.log_evidence, pricing, log_c)

    # The question is what h cannot reach at any sensible c, not what a low c leaves to the outer
    # test.
    level = max(forecast().log_c, pool.log_evidence + 1)
    if len(pool.x) >= LEAST_AUDITED and posterior.size <= JOINT_SIZE:
        least = min(BASE_SHAPED + SHAPED_PER_COORDINATE * posterior.size, len(pool.x) / 2)
        shape = fit_student(pool.x, flattened(pool.log_weights, least)[0])
        plan = plan_from_pool(posterior, pool, shape, is_thorough=False, rng=rng)
        if len(outliers := audit(posterior, proposal, level, plan, rng).outliers):
            pool.add(patch_around(outliers, shape), int(count) // 2)
    unreached = without_luck(posterior, proposal, trials(), level, rng).unreached_mass(level)
    final = replace(forecast(), unreached_mass=unreached).resting_on(pool.size)
    candidate = Candidate(posterior, density, final, pool.draws(2 * LANDMARKS, rng), SearchReport())
    return with_constant(Envelope.of(candidate), log_c)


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
