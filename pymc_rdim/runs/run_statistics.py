"""The statistics that are the same for every draw of a run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from pymc_rdim.deadline import OutOfTime, within
from pymc_rdim.exact.moves import LocalMove
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.model.priors.kinds import is_centred
from pymc_rdim.model.target import Target
from pymc_rdim.normalising.constants import Gap
from pymc_rdim.normalising.prior_mass import PriorMass, prior_mass
from pymc_rdim.results import statistics
from pymc_rdim.runs.fitted import Fitted, numerics
from pymc_rdim.runs.options import FitOptions
from pymc_rdim.runs.progress import progress

_log = logging.getLogger("pymc.rdim")

VAGUE_SCALE, VAGUE_LOG_SCALE = 30.0, 3.0  # Of a prior, and of a transformed one.

_GAP_PREFIXES = {
    Gap.IMPROPER: statistics.IMPROPER_PREFIX,
    Gap.VARYING: statistics.VARYING_PREFIX,
    Gap.UNKNOWN: statistics.UNKNOWN_PREFIX,
}


@contextmanager
def sparing_the_draws(consequence: str) -> Iterator[None]:
    """Log any error in work that the draws do not depend on, and go on."""
    try:
        yield
    except OutOfTime:
        _log.warning("%s, because max_seconds ran out. The draws are kept.", consequence)
    except Exception as error:
        _log.warning("%s, because of %r. The draws are kept.", consequence, error)
        _log.debug("Its traceback:", exc_info=True)


def mass_of_prior(fitted: Fitted, seconds: float, progressbar: bool) -> PriorMass:
    """Return the prior's integral; NaN for a block, which gives no evidence, or after an error."""
    target = fitted.target
    if target.is_whole:
        consequence = "The prior's constant is unknown, and so the evidence is unreliable"
        shown = progress(target, "Integrating the priors", progressbar)
        with sparing_the_draws(consequence), numerics(target), within(seconds), shown:
            return prior_mass(target, fitted.envelope.density)
    return PriorMass(np.nan, np.nan)


def run_statistics(fitted: Fitted, mass: PriorMass, options: FitOptions) -> dict[str, Any]:
    """Return them by name."""
    report, move, target = fitted.envelope.report, fitted.envelope.move, fitted.target
    # The fit of a block saw the other variables only at their initial values.
    is_final = not target.others
    flags = [_GAP_PREFIXES[gap] + name for name, gap in mass.gaps.items()]
    # What a remedy depends on: a stored run is diagnosed without its model.
    flags += [statistics.CENTRED_PREFIX + name for name in _centred(target)]
    for prefix, names in (
        (statistics.VAGUE_PREFIX, _vague(fitted.posterior)),
        (statistics.LEAD_PREFIX, report.doubted),
        (statistics.DRIFT_PREFIX, report.drifting),
    ):
        flags += [
            prefix + target.model.values_to_rvs[v].name for v in target.variables if v.name in names
        ]
    if options.is_given:
        flags.append(statistics.GIVEN)
    if is_final and not (report.search_ran or options.is_given):
        flags.append(statistics.NOT_SEARCHED)
    if target.is_opaque or target.space.is_integer.any():
        flags.append(statistics.GRADIENT_FREE)
    present: dict[str, Any] = {flag.replace("/", "_"): True for flag in flags}
    if fitted.noise is not None:
        present["rdim_noise"] = fitted.noise
    return present | {
        "rdim_log_c": fitted.envelope.log_c,
        "rdim_unreached_mass": report.unreached_mass if is_final else np.nan,
        "rdim_search_complete": report.search_complete or not is_final,
        "rdim_log_prior_mass": mass.log_mass,
        "rdim_constants_mcse": float(np.hypot(mass.mcse, report.normaliser_mcse)),
        "rdim_scouts": report.scouts,
        "rdim_envelope": list(statistics.ENVELOPES).index(fitted.envelope.density.kind),
        "rdim_leapfrog_steps": move.steps if isinstance(move, LocalMove) else 0,
        "rdim_whole_model": target.is_whole,
        statistics.CROSSCHECK_FAILED: target.crosscheck.has_failed,
    }


def _centred(target: Target) -> list[str]:
    """Name the step's variables whose prior has a location and a scale that is itself sampled."""
    rvs = map(target.model.values_to_rvs.get, target.variables)
    return [rv.name for rv in rvs if is_centred(target.model, rv)]


def _vague(posterior: Posterior) -> tuple[str, ...]:
    """Name the value variables whose priors are flat, or span orders of magnitude."""
    prior, space = posterior.rough_prior, posterior.space
    is_wide = prior.scale > np.where(space.is_transformed, VAGUE_LOG_SCALE, VAGUE_SCALE)
    return space.names_at((is_wide & ~prior.boxed) | prior.unbounded)
