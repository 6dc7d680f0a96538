"""Finding where the mass is: by climbing where that works, and by tempering where it does not."""

from dataclasses import dataclass, field, replace
from itertools import islice, permutations
from typing import overload

import numpy as np

from pymc_rdim.densities.conditioned import Conditioned
from pymc_rdim.densities.family import Knowledge
from pymc_rdim.densities.mixture import Density, Mixture
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.densities.student.fit import fit_student, mixture_components
from pymc_rdim.densities.triangular.fit import by_influence
from pymc_rdim.errors import ModelError
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.fit.candidate import Draft, Exploration
from pymc_rdim.fit.pool import Pool
from pymc_rdim.fit.refusals import refuse_improper
from pymc_rdim.numerics import Array, Rng, normalise
from pymc_rdim.reductions.symmetry.chart import Chart, Charted
from pymc_rdim.reductions.symmetry.reduction import chart_around, find_phases, in_chart
from pymc_rdim.search.modes import MAX_MODES, Peak, Survey, finite_points, search
from pymc_rdim.search.rugged import search_rugged
from pymc_rdim.search.settling import settle, spread, travel
from pymc_rdim.search.spikes import find_spikes
from pymc_rdim.search.tempering import temper


@dataclass(frozen=True, eq=False)
class ChartedExploration(Exploration):
    """An exploration that is best refined as ``inner``, in a chart's coordinates."""

    chart: Chart = field(kw_only=True)
    inner: Exploration = field(kw_only=True)


@overload
def explore(problem: Problem, rng: Rng) -> Exploration: ...
@overload
def explore(problem: Problem, rng: Rng, tempers: bool) -> Exploration | None: ...
def explore(problem: Problem, rng: Rng, tempers: bool = True) -> Exploration | None:
    """Find the mass, and draw a first round of trials there.

    A head start spares the tempering if it is of use, but never the search. Returns None if
    tempering is needed and not allowed.
    """
    head_start = None if isinstance(problem.head_start, Conditioned) else problem.head_start
    x, logp = finite_points(problem, rng)
    seeds = x[np.argsort(-logp)[: min(8, np.isfinite(logp).sum())]]
    is_rough = problem.space.is_integer.any() or problem.is_noisy
    survey = None if is_rough else search(problem, x, logp, rng)
    if survey is not None and survey.rugged.any():
        survey = search_rugged(survey, rng)
    best = seeds[0] if survey is None else survey.peaks[0].laplace.mean
    problem = replace(problem, angle_centre=problem.space.wrapped(best))
    if survey is not None:
        top = survey.peaks[0].laplace
        refuse_improper(problem, top.mean, top, np.array([p.laplace.mean for p in survey.peaks]))
        is_split = survey.rugged.any() or survey.labels is not None or len(survey.heavy) > 1
        has_phases = (
            is_split and problem.can_be_charted and problem.size <= problem.effort.scanned_size
        )
        phases = find_phases(problem, top.mean) if has_phases else np.empty(0, int)
        if survey.rugged.any() or survey.labels is not None or phases.size:
            return _from_peaks(problem, survey, phases, rng)
    laplace = _laplace(problem, survey)
    found = len(laplace.components) if laplace else 1, survey is None or survey.is_complete
    useless, efficiency = problem.effort.useless_efficiency, 0.0
    if laplace is not None and survey is not None:
        draft, pool = Draft(laplace, laplace), Pool(problem, rng)
        draft = draft if head_start is None else draft.joined_by(head_start)
        efficiency = pool.add(draft.density, first_round(problem, draft))
        # One Student-t comes from the user's draws, which may have missed what tempering finds.
        is_confirmed = not isinstance(head_start, StudentT | None)
        if efficiency > useless and (survey.is_regular or is_confirmed):
            return Exploration(problem, draft, pool, survey.is_regular, *found)
    if not tempers:
        return None
    draft = _from_population(
        problem, _tempered(problem, seeds, rng), laplace if efficiency > useless / 10 else None
    )
    widths = np.linalg.norm(draft.main_mode.factor, axis=1)
    if spikes := [(1.0, spike) for spike in find_spikes(problem, Walkers(x, logp), widths)]:
        core, modes = (Mixture.of([(2.0, old), *spikes]) for old in (draft.core, draft.modes))
        draft = Draft(core, modes)
        found = len(draft.modes.components), found[1]
    draft, pool = draft if head_start is None else draft.joined_by(head_start), Pool(problem, rng)
    if not pool.add(draft.density, 2 * first_round(problem, draft)):
        raise ModelError(
            f"The density is positive at {problem.space.describe(seeds[0])} but at almost no point "
            "near it. Write an equality constraint into the parameters, not into a Potential."
        )
    if (cover := _around_neglected(problem, draft, pool, survey)) is not None:
        draft = draft.covering(cover)
        pool.add(cover, first_round(problem, draft))
    return Exploration(problem, draft, pool, False, *found)


def least_round(problem: Problem, draft: Draft) -> int:
    """Return the fewest trials from which a draft can be improved."""
    return 300 + 40 * problem.size + 150 * min(len(draft.modes.components), 8)


def first_round(problem: Problem, draft: Draft) -> int:
    """Return how many trials a first round draws."""
    least = least_round(problem, draft)
    return problem.affordable(0.004, least, 2000 + least)


def _tempered(problem: Problem, seeds: Array, rng: Rng) -> Array:
    """Return points that roughly follow π; ``seeds`` are points known to have positive density."""
    problem.announce("tempering")
    effort, size = problem.effort, problem.size
    most = (200 if problem.is_costly else 600) + 25 * size
    x = problem.reference.sample(rng, min(effort.tempered_walkers.at(problem.cost), most))
    x = problem.space.rounded(np.concatenate([x, seeds]))
    walkers, sweeps = Walkers(x, problem.log_density(x)), problem.sweeps(4, min(4 + size // 2, 24))
    *_, last = temper(problem, walkers, (0, 1), effort.tempering_stages, sweeps, rng)
    return last.x


def _laplace(problem: Problem, survey: Survey | None) -> Mixture | None:
    """Mix Laplace's approximations at the regular peaks with mass, inside the chosen turn."""
    regular = [peak for peak in survey.peaks if peak.regular] if survey else []
    if not regular:
        return None
    peaks: list[Peak] = Survey(problem, regular).heavy
    masses = normalise(np.array([peak.log_mass for peak in peaks])) + 0.1 / len(peaks)
    return Mixture.of(
        (mass, replace(p.laplace, mean=problem.space.wrapped(p.laplace.mean, problem.angle_centre)))
        for mass, p in zip(masses, peaks, strict=True)
    )


def _first_core(problem: Problem, x: Array, modes: Mixture) -> Mixture:
    """Fit the flexible families to walkers."""
    known = Knowledge(problem, modes, x, np.full(len(x), 1 / len(x)), max(6, len(x) // 300))
    parts = [t.widened(1.2, min(t.df, 6.0)) for t in mixture_components(known)]
    core: list[tuple[float, Density]] = [(1 / len(parts), part) for part in parts]
    transports = by_influence(known)
    return Mixture.of([*core, *((1 / len(transports), shaped) for shaped in transports)])


def _from_population(problem: Problem, x: Array, laplace: Mixture | None) -> Draft:
    """Start from tempering's points, without losing modes that only the search found."""
    modes = Mixture.of([(1.0, fit_student(x, np.full(len(x), 1 / len(x))))])
    core = [(1.0, _first_core(problem, x, modes))]
    if laplace is not None:
        core.append((0.4, laplace))
        if len(laplace.components) > 1:
            modes = Mixture.of([(1.0, modes), (1.0, laplace)])
    return Draft(Mixture.of(core), modes)


def _from_peaks(problem: Problem, survey: Survey, phases: Array, rng: Rng) -> Exploration:
    """Fill the peaks with walkers, since tempering would lose the narrow ones, and fit to those."""
    effort = problem.effort
    masses = normalise(np.array([peak.log_mass for peak in survey.heavy]))
    peaks = survey.heavy[: np.count_nonzero(masses > effort.tolerated_mass)]
    shares = normalise(np.log(masses[: len(peaks)]) / 2)
    total = max(effort.settled_walkers.at(problem.cost), 6 * min(problem.size, 16) ** 2)
    counts = np.maximum(shares * total, 4 * problem.size + 8).astype(int)
    means = problem.space.wrapped(np.array([p.laplace.mean for p in peaks]), problem.angle_centre)
    starts = [spread(problem, x, n, survey.loose, rng) for x, n in zip(means, counts, strict=True)]
    sweeps = effort.settling_sweeps.at(problem.cost * counts.sum())
    verdict = survey.is_complete, survey.unseen_mass
    clouds = [survey.ordered(p.laplace.sample(rng, n)) for p, n in zip(peaks, counts, strict=True)]
    chart = chart_around(
        list(map(np.vstack, zip(starts, clouds, strict=True))), survey.labels, phases
    )
    charted, starts = in_chart(problem, chart), [chart.forward(x)[0] for x in starts]
    frames = [fit_student(chart.forward(x)[0]).factor for x in clouds]
    groups = [walkers.x for walkers in settle(charted, starts, frames, sweeps, rng)]
    inner = _from_groups(charted, groups, shares, rng)
    if inner.pool.size < 2 * effort.useless_efficiency * len(inner.pool.x) and problem.has_gradient:
        most = np.maximum(shares * effort.travellers.at(problem.cost), 2 * problem.size).astype(int)
        groups = [
            chart.forward(travel(problem, chart.backward(y[-n:])[0], rng))[0]
            for y, n in zip(groups, most, strict=True)
        ]
        inner = _from_groups(charted, groups, shares, rng)
    count = inner.modes * round(np.exp(chart.log_copies))
    inner = Exploration(inner.problem, inner.draft, inner.pool, False, count, *verdict)
    if survey.labels is None and not phases.size:
        return replace(inner, problem=problem)
    orders = islice(permutations(range(len(chart.margins) + 1)), MAX_MODES)
    copies = [survey.relabelled(peak, np.array(order)) for order in orders for peak in peaks]
    modes = Mixture.of((1.0, peak.laplace) for peak in copies[:MAX_MODES])
    draft = Draft(Mixture.of([(1.0, Charted(inner.draft.density, chart))]), modes)
    pool = Pool(problem, rng)
    pool.add(draft.density, least_round(problem, draft))
    return ChartedExploration(
        problem, draft, pool, False, inner.modes, *verdict, chart=chart, inner=inner
    )


def _from_groups(problem: Problem, groups: list[Array], shares: Array, rng: Rng) -> Exploration:
    """Start from each peak's walkers. Groups that have met are one mode."""
    shapes: list[StudentT] = []
    masses: list[float] = []
    for x, share in zip(groups, shares, strict=True):
        radii = [np.median(shape.squared_radius(x)) for shape in shapes]
        if min(radii, default=np.inf) < 1.5 * problem.size + 4:
            masses[int(np.argmin(radii))] += share
        else:
            shapes.append(fit_student(x, most_df=6.0))
            masses.append(share)
    modes, x = Mixture.of(zip(masses, shapes, strict=True)), np.concatenate(groups)
    core = Mixture.of([(1.0, _first_core(problem, x, modes)), (0.3, modes)])
    draft, pool = Draft(core, modes), Pool(problem, rng)
    pool.add(draft.density, 2 * first_round(problem, draft))
    return Exploration(problem, draft, pool, False, len(shapes))


def _around_neglected(
    problem: Problem, draft: Draft, pool: Pool, survey: Survey | None
) -> Mixture | None:
    """Return a density around the hints and peaks that tempering left uncovered."""
    places = [(x, draft.main_mode.factor * scale) for x in problem.starts for scale in (0.05, 0.5)]
    places += [(p.laplace.mean, p.laplace.factor) for p in (survey.heavy if survey else [])]
    x = problem.space.wrapped(np.array([x for x, _ in places]), problem.angle_centre)
    logp = problem.log_density(x)
    excess = logp - draft.density.log_density(x) - pool.log_evidence
    missed = np.flatnonzero((excess > np.log(100)) & (logp > np.median(pool.logp) - 10))
    return (
        Mixture.of((1, StudentT(x[i], places[i][1], 4.0)) for i in missed) if missed.size else None
    )
