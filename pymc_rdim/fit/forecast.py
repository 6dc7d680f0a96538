"""Choosing c, which trades trials per draw against correlation between draws."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_rdim.numerics import Array

UNREACHED = 10.0  # Where π exceeds c·h by this factor, a chain rarely arrives and long stays.
HEAVY_MASS = 5e-4
WANTED_TIME = 1.4  # The autocorrelation time that counts as near-independent.
CYCLED_TIME, CYCLED_UNREACHED = 1.7, 50.0  # The same, where local moves shorten stays.


@dataclass(frozen=True)
class Plan:
    """A constant and what it predicts.

    ``seconds`` is the cost of one effective draw. ``mismatch`` is E[π/h] / ∫π under π, the number
    of trials that are worth one draw in importance sampling. ``heavy_mass`` is the posterior mass
    where a chain would stay for more than a few draws.
    """

    log_c: float
    log_evidence: float
    trials: float
    autocorrelation_time: float
    unreached_mass: float
    seconds: float
    mismatch: float
    heavy_mass: float

    def missing(self, mass: float) -> "Plan":
        """Return the plan, given other evidence that this much mass is unreached."""
        return replace(self, unreached_mass=max(self.unreached_mass, float(mass)))

    def resting_on(self, effective_trials: float) -> "Plan":
        """Return the plan, allowing that a handful of trials cannot vouch for anything."""
        return self.missing(1 / effective_trials if effective_trials < 30 else 0.0)


def choose_constant(
    log_ratios: Array,
    weights: Array,
    log_evidence: float,
    trial_seconds: float,
    fixed_seconds: float,
    log_c: float | None = None,
    most_trials: float | None = None,
    margin: float = 1.0,
    is_cycled: bool = False,
) -> Plan:
    """Choose c for effective draws per second, then raise it to near-independence if affordable.

    Parameters
    ----------
    log_ratios, weights : array
        log(π/h) at a weighted sample of π.
    log_evidence : float
        log ∫π.
    trial_seconds, fixed_seconds : float
        The cost of a trial, and all other costs as shared among the draws.
    log_c : float, optional
        Predict for this constant, with no choice.
    most_trials : float, optional
        A limit on trials per draw, in place of one that follows from their cost.
    margin : float
        Pay up to this multiple of the least cost for a higher c, even if the sample shows no need.
    is_cycled : bool
        Whether local moves free the chain from heavy weights, so that c need not.
    """
    mass, edges = np.histogram(
        (log_ratios - log_evidence).clip(-6, 18), 480, (-6, 18), weights=weights
    )
    ratios = np.exp(edges[:-1] + 0.025)[mass > 0]
    mass = mass[mass > 0] / mass.sum()
    most_trials = most_trials or float(np.clip(4e-3 / trial_seconds, 25, 1000))
    constants = np.exp(np.arange(-0.3, np.log(most_trials), 0.05))
    if log_c is not None:
        constants = np.exp([np.clip(log_c - log_evidence, -50, 50)])
    # With W = max(1, w) and p = E[1/W] under π, a trial is kept with probability p / c, and the
    # chain leaves x with probability E[min(1/W, 1/W(x))] / p.
    inverse = np.minimum(1, constants[:, None] / ratios)
    dominated = inverse @ mass
    above = dominated[:, None] - np.cumsum(mass * inverse, axis=1)
    leaving = (np.cumsum(mass) * inverse + np.maximum(above, 0)) / dominated[:, None]
    # Longer stays than a run shows are counted as unreached mass.
    times = (2 / np.maximum(leaving, 1e-3) - 1) @ mass
    trials = constants / dominated
    unreached = (inverse < 1 / (CYCLED_UNREACHED if is_cycled else UNREACHED)) @ mass
    seconds = (trials * trial_seconds + fixed_seconds) * times
    seconds[1:][trials[1:] > most_trials] = np.inf
    best = int(np.argmin(seconds))
    # Near-independence is worth a higher price than a margin of safety in the tails is.
    heavy = (inverse < 3 / UNREACHED) @ mass
    wishes = [(times <= WANTED_TIME, 4.0), (heavy < HEAVY_MASS, 1.3)]
    mismatch = float(mass @ np.minimum(ratios, 100))
    wishes.append((trials > 25 * mismatch, margin))
    if trial_seconds < 0.3 * fixed_seconds:
        # A few thousand trials do not show a thin far tail, and stays in it shorten as c rises.
        wishes.append((trials > 2.5, 1.1))
    if trial_seconds >= 1e-2 and times[best] < 2:
        # Few trials have been seen, so the tails are worse than they look; but calls are dear.
        wishes = [(times <= 1.005, 1.1)]
    if is_cycled:
        wishes = [(times <= CYCLED_TIME, 2.0)]
    for is_met, price in wishes:
        limit = price * seconds.min()
        while not is_met[best] and best + 1 < len(constants) and seconds[best + 1] < limit:
            best += 1
    return Plan(
        log_c=float(np.log(constants[best]) + log_evidence) if log_c is None else log_c,
        log_evidence=log_evidence,
        trials=float(trials[best]),
        autocorrelation_time=float(times[best]),
        unreached_mass=float(unreached[best]),
        seconds=float(seconds[best]),
        mismatch=mismatch,
        heavy_mass=float(heavy[best]),
    )
