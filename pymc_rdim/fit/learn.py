"""The loop that turns an exploration into a confirmed envelope."""

import logging
from dataclasses import replace
from itertools import cycle

import numpy as np

from pymc_rdim.densities.family import Family, Knowledge
from pymc_rdim.densities.mixture import Density, Mixture
from pymc_rdim.densities.screened.fit import fit_screen, is_screenable, normalised
from pymc_rdim.densities.student.fit import mixture_components, refit_modes
from pymc_rdim.densities.triangular import fit as transport
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.fit.audit import cover, tempered_strays, witness
from pymc_rdim.fit.candidate import Draft, Exploration, Fit
from pymc_rdim.fit.first_round import ChartedExploration, first_round, least_round
from pymc_rdim.fit.forecast import HEAVY_MASS, Plan, choose_constant
from pymc_rdim.fit.pool import Pool
from pymc_rdim.fit.refusals import refuse_improper
from pymc_rdim.fit.stacking import restack
from pymc_rdim.numerics import Rng
from pymc_rdim.reductions.symmetry.chart import Charted

_log = logging.getLogger(__name__)

# A transport is slow to fit, so the rounds take these in turn.
TRANSPORTS: tuple[Family, ...] = (
    transport.by_influence,
    transport.oblique,
    transport.in_model_order,
    transport.by_cluster,
)
KEPT_DRAWS = 64


def refine(start: Exploration, rng: Rng, rounds: int | None = None) -> tuple[Fit, Draft]:
    """Refit to rounds of trials until more would not pay, and a witness confirms the result."""
    if isinstance(start, ChartedExploration):
        return _refined_in_chart(start, rng, rounds)
    problem, draft, pool = start.problem, start.draft, start.pool
    effort = problem.effort
    rounds = rounds or int(
        np.clip(effort.refining_seconds / _arithmetic(problem), 3, effort.rounds)
    )
    plans = [forecast(problem, pool, draft.density)]
    for turn, shaping in zip(range(rounds), cycle(TRANSPORTS)):
        problem.announce("refining the envelope")
        is_hard = _is_hard(start, draft, plans)
        flexible = is_hard or _is_worth_shaping(problem, draft, plans[-1])
        draft = refit(problem, draft, pool, turn, shaping if flexible else None, is_hard)
        plan = forecast(problem, pool, draft.density, is_hard)
        is_hard = _is_hard(start, draft, [*plans, plan])
        size = _round_size(problem, draft, turn + 1)
        # A good ellipsoid can be judged by old trials, but a flexible fit needs its own.
        is_drawn = is_hard or _is_worth_more(problem, pool, draft, plan, size)
        if is_drawn:
            pool.add(draft.density, size)
            plan = forecast(problem, pool, draft.density, is_hard)
        plans.append(plan)
        _log.debug("round %d: %s, pool size %.0f", turn, plan, pool.size)
        is_stalled = _is_stalled(problem, plans)
        if plan.autocorrelation_time > 2 * effort.poor_time:
            # Local moves can take over within a mode, but not between modes.
            if start.modes > 1 and turn < rounds - 1:
                pool.add(draft.density, size)
                continue
            if is_stalled:
                break
        goes_on = is_drawn and (not is_hard or _is_worth_more(problem, pool, draft, plan, size))
        if goes_on and not is_stalled and turn < rounds - 1:
            continue
        covered = bool(draft.covers)
        draft, plan, is_confirmed = _confirm(problem, draft, pool, plan, is_hard, rng)
        if is_confirmed and covered and not problem.is_costly:
            # Where one gap was found there are often more, and one witness can miss a gap.
            draft, plan, is_confirmed = _confirm(problem, draft, pool, plan, is_hard, rng)
        if is_confirmed and (plan.heavy_mass < HEAVY_MASS or problem.is_costly or turn >= 6):
            break
    if is_hard:
        heavy, mode = np.argsort(-pool.log_weights)[:200], draft.main_mode
        far = pool.x[heavy[np.argsort(-mode.squared_radius(pool.x[heavy]))[:10]]]
        refuse_improper(problem, pool.x[heavy[0]], mode, far)
    draws = pool.draws(KEPT_DRAWS, rng)
    return Fit(
        problem, draft.density, plan, draws, start.modes, start.is_complete, start.search_mcse
    ), draft


def _refined_in_chart(start: ChartedExploration, rng: Rng, rounds: int | None) -> tuple[Fit, Draft]:
    effort = start.problem.effort
    inner, _ = refine(start.inner, rng, rounds or effort.charted_rounds)
    # Local moves cannot pass between copies, so a higher c must reach what the rounds left.
    left = inner.plan.unreached_mass
    rise = float(np.clip(4 * left / effort.poor_mass, *effort.charted_margin))
    log_c = inner.plan.log_c + np.log(rise)
    plan = forecast(inner.problem, start.inner.pool, inner.density, True, log_c).missing(
        left / rise
    )
    density = Charted(inner.density, start.chart)
    x, log_ratio = start.chart.backward(inner.draws.x)
    draws = Walkers(start.chart.shuffled(x, rng), inner.draws.logp + log_ratio)
    fit = replace(inner, problem=start.problem, density=density, plan=plan, draws=draws)
    return fit, replace(start.draft, core=Mixture.of([(1.0, density)]))


def forecast(
    problem: Problem,
    pool: Pool,
    density: Density,
    is_hard: bool = False,
    log_c: float | None = None,
) -> Plan:
    """Choose c for a density, from trials that it was not fitted to."""
    rows, weights = pool.validation()
    log_ratios = (pool.logp - pool.log_density(density))[rows]
    fixed = problem.effort.draw_seconds * (3 if is_hard else 1) + 0.2 * problem.cost
    # Integers have rare configurations, which no sample of this size shows.
    margin = 1.4 if problem.space.is_integer.any() else 1.15 if is_hard else 1.0
    plan = choose_constant(
        log_ratios,
        weights,
        pool.log_evidence,
        problem.cost + density.cost,
        fixed,
        log_c,
        margin=margin,
    )
    return plan.resting_on(pool.size)


def refit(
    problem: Problem, draft: Draft, pool: Pool, turn: int, shaping: Family | None, is_hard: bool
) -> Draft:
    """Let the families propose densities, and stack them with the old ones on held-out trials.

    With no ``shaping`` family, only each mode's Student-t is refitted.
    """
    rows = max(min(2500 + 1500 * turn, 7000), 60 * problem.size)
    x, weights = pool.training(rows)
    modes = refit_modes(draft.modes, x, weights)
    proposed = [*modes.components, *(part for cover in draft.covers for part in cover.components)]
    # Laplace's own normal has no sampling noise.
    proposed += [mode.widened(1, 1000.0) for _, mode in draft.students if not turn]
    if shaping is not None and len(x) > 4 * problem.size + 20:
        most = int(np.clip(8 + 6 * turn, 1, 3e4 / problem.size**2 + 1))
        known = Knowledge(problem, modes, x, weights, most)
        proposed += shaping(known)
        if is_hard:
            # Components go where the present envelope falls short.
            excess = pool.logp - pool.log_density(draft.density) - pool.log_evidence
            x, weights = pool.training(rows, 0.5 * excess.clip(0, 6))
        proposed += mixture_components(replace(known, x=x, weights=weights))
    return replace(draft, core=restack(draft.core, proposed, modes, pool), modes=modes)


def _confirm(
    problem: Problem, draft: Draft, pool: Pool, plan: Plan, is_hard: bool, rng: Rng
) -> tuple[Draft, Plan, bool]:
    """Hear the witness, then weigh and cover what it found; say whether that was negligible."""
    density, tolerated = draft.density, problem.effort.tolerated_mass
    before = plan
    if is_hard and not problem.is_costly:
        pool.add(density, problem.effort.witness_trials.at(problem.cost + 2 * density.cost))
        plan = forecast(problem, pool, density, is_hard)
    # Walkers look for weights that are high for any c, not only for a generous one.
    level = min(plan.log_c, pool.log_evidence + np.log(4 * plan.mismatch))
    heard = witness(problem, density, level, pool, draft.main_mode, is_hard, rng)
    powers = problem.effort.witness_powers if is_hard else ()
    found = [
        heard.strays,
        *(tempered_strays(problem, density, level, pool, p, rng) for p in powers),
    ]
    if covers := [(1.0, cover(strays, draft.main_mode)) for strays in found if len(strays)]:
        covering = Mixture.of(covers)
        pool.add(covering, _round_size(problem, draft, 2 * is_hard) // 2)
        # A cover reaches what it found by construction, so the old density's figure stands.
        plan, draft = forecast(problem, pool, density, is_hard), draft.covering(covering)
    unreached = max(plan.unreached_mass, heard.unreached_mass * min(1, np.exp(level - plan.log_c)))
    _log.debug("witness: %d strays, %.2g, %s", len(heard.strays), heard.unreached_mass, plan)
    # A higher c would hide new mass from the first test, though more may lie beyond it.
    is_confirmed = unreached < tolerated and plan.mismatch < 1.15 * before.mismatch
    is_confirmed |= problem.is_costly and unreached < 5 * tolerated
    return draft, forecast(problem, pool, draft.density, is_hard).missing(unreached), is_confirmed


def screened(fit: Fit, draft: Draft, pool: Pool, rng: Rng) -> Fit:
    """Thin a costly model's trials by a surrogate, if that saves calls."""
    problem, plan = fit.problem, fit.plan
    # A chart's trials are in a pool of its own.
    can_screen = is_screenable(problem) and not isinstance(fit.density, Charted)
    if not can_screen or plan.trials * plan.autocorrelation_time < 1.45:
        return fit
    density = fit_screen(fit.density, draft.modes, draft.main_mode, pool, rng)
    if density is None:
        return fit
    better = forecast(problem, pool, density)
    if better.seconds > plan.seconds or better.unreached_mass > problem.effort.tolerated_mass:
        return fit
    density, error = normalised(density, rng)
    error = float(np.hypot(error, fit.normaliser_mcse))
    return replace(
        fit, density=density, plan=better.missing(plan.unreached_mass), normaliser_mcse=error
    )


def _is_hard(start: Exploration, draft: Draft, plans: list[Plan]) -> bool:
    """Say whether the posterior has shown itself to be far from Gaussian."""
    # A costly model's first forecasts rest on few trials.
    refitted = plans[1 + start.problem.is_costly :]
    is_mismatched = any(plan.mismatch > start.problem.effort.nearly_gaussian for plan in refitted)
    return not start.is_gaussian or is_mismatched or len(draft.covers) > start.problem.is_costly


def _is_stalled(problem: Problem, plans: list[Plan]) -> bool:
    """Say whether the last two rounds gained little."""
    costs = [plan.seconds for plan in plans]
    return len(costs) > 2 and min(costs[-2:]) > problem.effort.progress * min(costs[:-2])


def _round_size(problem: Problem, draft: Draft, turn: int) -> int:
    if not turn:
        return first_round(problem, draft)
    size = problem.size
    least = min(least_round(problem, draft) * (2 + turn // 2), 6000 + 40 * size)
    seconds = problem.cost + 4 * draft.density.cost
    return int(max(least, min(0.02 * (1 + turn) / seconds, 4000 + 800 * size, 16_000)))


def _arithmetic(problem: Problem) -> float:
    """Return the seconds that the flexible families take in a round."""
    return 0.02 * problem.size + 0.001 * problem.size**2


def _waste(problem: Problem, draft: Draft, plan: Plan) -> float:
    """Return the seconds that a typical run would save under a perfect envelope."""
    excess = plan.trials * plan.autocorrelation_time - 1.3
    return problem.effort.typical_draws * (problem.cost + draft.density.cost) * excess


def _is_worth_shaping(problem: Problem, draft: Draft, plan: Plan) -> bool:
    return 0.4 * _waste(problem, draft, plan) > _arithmetic(problem)


def _is_worth_more(problem: Problem, pool: Pool, draft: Draft, plan: Plan, trials: int) -> bool:
    """Say whether another round of trials would repay its cost, or is needed to be safe."""
    size = problem.size
    if pool.size < 100 + 5 * size or plan.autocorrelation_time > 1.7:
        return True
    # Once the family fits, more trials remove only the noise in its parameters.
    noise = 3 * size * (size + 8) / pool.size
    removable = 0.4 if plan.mismatch > problem.effort.nearly_gaussian else min(0.4, noise)
    if is_screenable(problem) and pool.size > 100 * size and plan.mismatch < 3:
        removable = min(removable, 0.1)
    price = trials * (problem.cost + draft.density.cost)
    saving = removable * _waste(problem, draft, plan)
    return _is_worth_shaping(problem, draft, plan) and saving > price
