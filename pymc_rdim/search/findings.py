"""The search: from a start to a first mixture, and a first round of trials from it.

Every searcher adds peaks to a survey. The first mixture is then, in order of preference, Laplace's
approximations at those peaks, or a fit to walkers that were tempered from the prior. The narrow
peaks of a rugged landscape, which tempering would lose, are filled with walkers of their own.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from pymc_rdim.densities.defensive import DefensiveMixture
from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.densities.pool import Pool
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng, normalise
from pymc_rdim.search.first_round import USELESS_EFFICIENCY, first_round, fit_to_walkers, one_mode
from pymc_rdim.search.peaks.landscape import find_meeting_ends
from pymc_rdim.search.peaks.rugged import scan_rugged
from pymc_rdim.search.peaks.survey import Peak, Survey, heavy_among
from pymc_rdim.search.peaks.waves import climb_from_starts, follow_partial_hints, probe_in_waves
from pymc_rdim.search.probes import first_probes
from pymc_rdim.search.refusals import isolated_point_error, refuse_improper
from pymc_rdim.search.spikes import find_spikes
from pymc_rdim.search.start import Findings, SearchReport, Start
from pymc_rdim.search.walkers.settling import fill_peaks, seed_peaks, seed_point
from pymc_rdim.search.walkers.tempering import temper_from_prior

SEARCHERS: tuple[Callable[[Survey, Rng], None], ...] = (
    climb_from_starts,
    follow_partial_hints,
    probe_in_waves,
    scan_rugged,
    find_meeting_ends,
)

SEEDS = 8  # The best probes join the tempered walkers, in case few others have positive density.
# Of a mixture of peaks, this much is shared evenly, as Laplace's masses are rough.
EVEN_SHARE = 0.1
PEAK_ODDS = 0.4  # Of the peaks against a fit to tempered walkers.
HELD_SCALE = 0.3  # The least spread of an integer around a peak that was found with it held.
# A hint or a peak is neglected if it is nearly as high as the trials, and π/h is this much above
# its mean there. A hint is then patched at these multiples of the main mode's scale.
NEGLECTED_DEPTH, NEGLECTED_RATIO, HINT_SCALES, PATCH_DF = 10.0, 100.0, (0.05, 0.5), 4.0


def search(posterior: Posterior, start: Start, rng: Rng) -> Findings | None:
    """Find the mass. Returns None only if that takes tempering, and it is not allowed."""
    if start.findings is not None:
        return start.findings
    if start.is_local:
        return _around(posterior, start, rng)
    probes = first_probes(posterior, start.points, rng)
    # A climb can follow neither noise nor integers. Those are held, once tempering has placed them.
    if posterior.is_noisy or posterior.has_integers:
        centred = posterior.centred_on(probes.x[probes.logp.argmax()])
        return _by_tempering(Survey(centred, start, probes), None, rng)
    survey = _surveyed(posterior, start, probes, rng)
    if survey.is_symmetric:
        copies = Mixture.of((1.0, peak.laplace) for peak in survey.copies)
        sketch, no_trials = DefensiveMixture(copies, copies), Pool(survey.posterior, rng)
        return Findings(survey.posterior, sketch, no_trials, survey.report, symmetric=survey)
    if survey.rugged.any():
        return fill_peaks(survey.posterior, seed_peaks(survey, rng), survey.report, rng)
    laplace = _laplace(survey.posterior, [peak for peak in survey.peaks if peak.regular])
    if laplace is not None:
        survey.report = replace(survey.report, modes=len(laplace.components))
        mixture, pool = _with_head_start(laplace, laplace, start), Pool(survey.posterior, rng)
        efficiency = pool.add(mixture.density, first_round(posterior, mixture))
        if efficiency > USELESS_EFFICIENCY and survey.is_regular:
            return Findings(survey.posterior, mixture, pool, survey.report, is_gaussian=True)
        # It may still hold a mode that tempering loses.
        laplace = laplace if efficiency > USELESS_EFFICIENCY / 10 else None
    return _by_tempering(survey, laplace, rng) if start.may_temper() else None


def _around(posterior: Posterior, start: Start, rng: Rng) -> Findings:
    """Describe the one mode that the start lies in: by Laplace's method, or else by walkers."""
    x = start.points[0]
    posterior = posterior.centred_on(x)
    if not (posterior.is_noisy or posterior.has_integers):
        survey = Survey(posterior, start, Walkers.at(posterior, x[None]))
        climb_from_starts(survey, rng)
        if survey.is_regular and (laplace := _laplace(posterior, survey.peaks)) is not None:
            mixture, pool = DefensiveMixture(laplace, laplace), Pool(posterior, rng)
            if pool.add(mixture.density, first_round(posterior, mixture)) > USELESS_EFFICIENCY:
                return Findings(posterior, mixture, pool, SearchReport(), is_gaussian=True)
    return fill_peaks(posterior, seed_point(posterior, x, rng), SearchReport(), rng)


def _surveyed(posterior: Posterior, start: Start, probes: Walkers, rng: Rng) -> Survey:
    """Run the searchers, and centre the angles on the best peak."""
    survey = Survey(posterior, start, probes)
    for searcher in SEARCHERS:
        searcher(survey, rng)
    top = survey.peaks[0].laplace
    survey.posterior = posterior.centred_on(top.mean)
    summits = np.array([peak.laplace.mean for peak in survey.peaks])
    refuse_improper(survey.posterior, top.mean, top, summits)
    return survey


def _with_head_start(core: Mixture, modes: Mixture, start: Start) -> DefensiveMixture:
    head_start = start.head_start and start.head_start.as_head_start()
    return DefensiveMixture(core, modes).joined_by(head_start)


def _laplace(posterior: Posterior, peaks: Sequence[Peak]) -> Mixture | None:
    """Mix Laplace's approximations at the peaks with mass, inside the chosen turn."""
    if not peaks:
        return None
    peaks = heavy_among(peaks)
    masses = normalise(np.array([peak.log_mass for peak in peaks])) + EVEN_SHARE / len(peaks)
    shapes = (replace(p.laplace, mean=posterior.wrapped(p.laplace.mean)) for p in peaks)
    return Mixture.of(zip(masses, shapes, strict=True))


def _by_tempering(survey: Survey, laplace: Mixture | None, rng: Rng) -> Findings:
    """Start from tempered walkers, without losing modes that only the searchers found."""
    posterior, (x, logp) = survey.posterior, survey.probes
    seeds = x[np.argsort(-logp)[: min(SEEDS, np.isfinite(logp).sum())]]
    walkers = temper_from_prior(posterior, seeds, rng)
    modes = one_mode(walkers.x)
    core, report = fit_to_walkers(posterior, walkers.x, modes), survey.report
    widths = np.linalg.norm(DefensiveMixture(core, modes).main_mode.factor, axis=1)
    if posterior.has_integers and not posterior.is_noisy:
        survey.peaks, report = _with_integers_held(survey, walkers, widths, rng)
        laplace = _laplace(posterior, survey.peaks) if report.modes > 1 else None
    if laplace is not None:
        core = Mixture.of([(1.0, core), (PEAK_ODDS, laplace)])
        modes = Mixture.of([(1.0, modes), (1.0, laplace)]) if report.modes > 1 else modes
    if spikes := [(1.0, spike) for spike in find_spikes(posterior, survey.probes, widths)]:
        core, modes = (Mixture.of([(2.0, old), *spikes]) for old in (core, modes))
        report = replace(report, modes=len(modes.components))
    mixture, pool = _with_head_start(core, modes, survey.start), Pool(posterior, rng)
    if not pool.add(mixture.density, 2 * first_round(posterior, mixture)):
        raise isolated_point_error(posterior, seeds[0])
    if (patch := _around_neglected(survey, mixture, pool)) is not None:
        mixture = mixture.patched(patch)
        pool.add(patch, first_round(posterior, mixture))
    return Findings(posterior, mixture, pool, report)


def _with_integers_held(
    survey: Survey, walkers: Walkers, widths: Array, rng: Rng
) -> tuple[list[Peak], SearchReport]:
    """Search the real coordinates, with the integers where the highest walker has them."""
    posterior, best = survey.posterior, walkers.x[walkers.logp.argmax()]
    reals = np.flatnonzero(~posterior.space.is_integer)
    if not reals.size:
        return [], SearchReport()
    held = posterior.holding(best, reals)
    start = survey.start.restricted(reals, best[reals])
    found = _surveyed(held, start, first_probes(held, start.points, rng), rng)

    def embedded(peak: Peak) -> Peak:
        mean, factor = best.copy(), np.diag(np.maximum(widths, HELD_SCALE))
        mean[reals], factor[np.ix_(reals, reals)] = peak.laplace.mean, peak.laplace.factor
        return replace(peak, laplace=StudentT(mean, factor, peak.laplace.df))

    peaks = [embedded(peak) for peak in found.copies if peak.regular]
    return peaks, replace(found.report, modes=max(len(peaks), 1))


def _around_neglected(survey: Survey, mixture: DefensiveMixture, pool: Pool) -> Mixture | None:
    """Return a density around the hints and peaks that tempering left uncovered."""
    posterior, factor = survey.posterior, mixture.main_mode.factor
    places = [(x, factor * scale) for x in survey.start.points for scale in HINT_SCALES]
    places += [(peak.laplace.mean, peak.laplace.factor) for peak in survey.heavy]
    x, logp = Walkers.at(posterior, posterior.wrapped(np.array([x for x, _ in places])))
    is_high = logp > np.median(pool.logp) - NEGLECTED_DEPTH
    excess = logp - mixture.density.log_density(x) - pool.log_evidence
    missed = np.flatnonzero(is_high & (excess > np.log(NEGLECTED_RATIO)))
    if not missed.size:
        return None
    return Mixture.of((1, StudentT(x[i], places[i][1], PATCH_DF)) for i in missed)
