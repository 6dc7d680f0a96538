"""The statistics that are the same for every draw of a run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from pymc_rdim.model.priors.kinds import is_centred
from pymc_rdim.model.target import Target
from pymc_rdim.normalising.constants import Gap
from pymc_rdim.normalising.prior_mass import PriorMass, prior_mass
from pymc_rdim.results import statistics
from pymc_rdim.runs.fitted import Fitted, numerics
from pymc_rdim.runs.options import FitOptions

_log = logging.getLogger("pymc.rdim")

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
    except Exception as error:
        _log.warning("%s, because of %r. The draws are kept.", consequence, error)
        _log.debug("Its traceback:", exc_info=True)


def mass_of_prior(fitted: Fitted) -> PriorMass:
    """Return the prior's integral; NaN for a block, which gives no evidence, or after an error."""
    if fitted.target.is_whole:
        consequence = "The prior's constant is unknown, and so the evidence is unreliable"
        with sparing_the_draws(consequence), numerics(fitted.target):
            return prior_mass(fitted.target, fitted.envelope.density)
    return PriorMass(np.nan, np.nan)


def run_statistics(fitted: Fitted, mass: PriorMass, options: FitOptions) -> dict[str, Any]:
    """Return them by name."""
    report, target = fitted.envelope.report, fitted.target
    # The fit of a block saw the other variables only at their initial values.
    is_final = not target.others
    flags = [_GAP_PREFIXES[gap] + name for name, gap in mass.gaps.items()]
    # What a remedy depends on: a stored run is diagnosed without its model.
    flags += [statistics.CENTRED_PREFIX + name for name in _centred(target)]
    for prefix, names in (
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
        "rdim_whole_model": target.is_whole,
        statistics.CROSSCHECK_FAILED: target.crosscheck.has_failed,
    }


def _centred(target: Target) -> list[str]:
    """Name the step's variables whose prior has a location and a scale that is itself sampled."""
    rvs = map(target.model.values_to_rvs.get, target.variables)
    return [rv.name for rv in rvs if is_centred(target.model, rv)]
