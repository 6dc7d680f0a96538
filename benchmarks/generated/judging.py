"""Whether a run's draws and evidence agree with a case's, and the verdict that follows.

A perfect sampler is called silently wrong on at most `FALSE_ALARM` of the cases: half of that is
shared between all the comparisons of draws (Bonferroni), and half goes to the evidence.
"""

import itertools
from types import SimpleNamespace

import numpy as np
from arviz_stats.base import array_stats
from scipy import stats

from benchmarks.judging import FALSE_ALARM, events

VERDICTS = ("right", "flagged", "refused", "slow", "silently wrong", "crashed")
CHAINS, DRAWS = 4, 1000
SLOW_SECONDS = 20
EXACT_DRAWS = 40_000  # Ten times a run's, so that their own error costs little power.
LEAST_ESS = 400  # What a clean diagnosis promises, so a lower one cannot widen a tolerance.
EVIDENCE_SLACK = 0.005  # Nats, for quadrature and float32.
DECIMALS = 9  # Equal summaries of integers must compare as equal.


def summaries(exact):
    """Return, by name, functions that see a small error shared by all of a vector's entries."""

    def mean_power(name, power):
        centre, spread = exact[name].mean(axis=0), exact[name].std(axis=0).clip(min=1e-3)
        return lambda d: np.mean(((d[name] - centre) / spread) ** power, axis=1).round(DECIMALS)

    vectors = [name for name, draws in exact.items() if draws[0].size > 1]
    return {
        f"{label} of {name}": mean_power(name, power)
        for name in vectors
        for label, power in {"mean": 1, "spread": 2}.items()
    }


def cell_of(part, draws, exact):
    """Return the mode of each draw; without modes, the side of the first entry's median."""
    if part.mode_of is not None:
        return part.mode_of(draws)
    name = next(iter(exact))
    ours, theirs = (d[name].reshape(len(d[name]), -1)[:, 0] for d in (draws, exact))
    return ours > np.median(theirs)


def comparisons(case, draws, exact):
    """Yield (label, in the run, in the exact draws) for events within parts and across pairs."""
    cells = {}
    for name, part in case.parts.items():
        known = SimpleNamespace(
            exact=exact[name], derived=summaries(exact[name]), mode_of=part.mode_of
        )
        for label, ours, theirs in events(known, draws[name]):
            yield f"{name} {label}", ours, theirs
        cells[name] = [cell_of(part, d[name], exact[name]) for d in (draws, exact)]
    for a, b in itertools.combinations(cells, 2):
        for i, j in itertools.product(np.unique(cells[a][1]), np.unique(cells[b][1])):
            both = [(x == i) & (y == j) for x, y in zip(cells[a], cells[b], strict=True)]
            yield f"{a} in {i:.0f} with {b} in {j:.0f}", *both


def p_value(share, size, exact_share):
    """Return that of Fisher's exact test between `size` independent draws and the exact ones."""
    count, exact_count = np.round(share * size), np.round(exact_share * EXACT_DRAWS)
    law = stats.hypergeom(size + EXACT_DRAWS, count + exact_count, size)
    return 2 * np.minimum(law.cdf(count), law.sf(count - 1))


def event_ess(event, run_ess):
    """Return an event's ESS, but at most the run's: a tail seldom visited looks independent."""
    by_chain = event.reshape(CHAINS, -1).astype(float)
    own = array_stats.ess(by_chain, method="mean") if event.std() else run_ess
    return int(np.clip(min(own, run_ess), LEAST_ESS, len(event)))


def draws_off(case, draws, ess):
    """Return the events whose shares are beyond Monte Carlo error, given the run's smallest ESS."""
    compared = [
        (label, ours, theirs.mean())
        for label, ours, theirs in comparisons(case, draws, case.exact(EXACT_DRAWS))
    ]
    level, found = FALSE_ALARM / 2 / len(compared), []
    shares, exact_shares = np.array([(ours.mean(), share) for _, ours, share in compared]).T
    # What passes as independent draws passes with any ESS, so few need theirs.
    for i in np.flatnonzero(p_value(shares, len(compared[0][1]), exact_shares) < level):
        label, ours, _ = compared[i]
        if p_value(shares[i], event_ess(ours, ess), exact_shares[i]) < level:
            found.append(f"{label}: {shares[i]:.4f} for {exact_shares[i]:.4f}")
    return found


def evidence_off(case, estimate, mcse):
    allowed = stats.norm.isf(FALSE_ALARM / 4) * mcse + EVIDENCE_SLACK
    if abs(estimate - case.log_evidence) <= allowed:
        return []
    return [f"log evidence: {estimate:.3f} ± {mcse:.3f} for {case.log_evidence:.3f}"]


def judge(case, draws, ess, diagnosis, evidence, seconds):
    """Return the verdict on a run that ended, and what was off, whether or not it was flagged."""
    in_draws = draws_off(case, draws, ess)
    in_evidence = evidence_off(case, evidence.estimate, evidence.mcse)
    if (diagnosis.ok and in_draws) or (evidence.reliable and in_evidence):
        verdict = "silently wrong"
    elif not (diagnosis.ok and evidence.reliable):
        verdict = "flagged"
    else:
        verdict = "slow" if seconds > SLOW_SECONDS else "right"
    return verdict, in_evidence + in_draws
