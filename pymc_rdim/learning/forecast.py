"""Choosing c, which trades trials per draw against correlation between draws.

Let m(x) = min(1, c / W(x)), and p = E[m] under π. A trial is kept with probability p Z / c, and the
chain leaves x with probability ℓ(x) = E[min(m, m(x))] / p (Tierney, 1994, section 2.3.4). Stays are
geometric, so the autocorrelation time is about E[2 / ℓ − 1].
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymc_rdim.numerics import Array

# Where W exceeds c by this factor, a chain rarely arrives and long stays: that mass is *unreached*.
# Local moves shorten stays, so a chain that is cycled with them tolerates more.
UNREACHED, CYCLED_UNREACHED = 10.0, 50.0
HEAVY, HEAVY_MASS = UNREACHED / 3, 5e-4  # The same for stays of a few draws, and what is tolerated.
LEAST_VOUCHING = 30  # Fewer effective trials than this vouch only for all but one share of π.

LOG_RATIOS, BINS = (-6, 18), 480  # Of W / Z, in the histogram from which c is chosen.
LOWEST_LOG_C, LOG_C_STEP, FARTHEST_LOG_C = -0.3, 0.05, 50  # Over Z.
LONGEST_STAY = 1000  # Longer ones than a run shows are counted as unreached mass.
LARGEST_RATIO = 100  # Beyond it, one point would decide `trials_per_ess`.
DRAW_ALLOWANCE, TRIAL_LIMITS = 4e-3, (25, 1000)  # Seconds of trials for one draw, within limits.


class Wish(NamedTuple):
    """An aim for c, and the multiple of the least cost that it is worth."""

    aim: float
    price: float


NEAR_INDEPENDENCE = Wish(1.4, 4.0)  # The autocorrelation time,
CYCLED_INDEPENDENCE = Wish(1.7, 2.0)  # the same where local moves shorten stays,
DEAR_INDEPENDENCE = Wish(1.005, 1.1)  # and where few trials were seen, so tails are understated.
LIGHT_TAILS = Wish(HEAVY_MASS, 1.3)
SPARE_TRIALS = Wish(2.5, 1.1)  # Thousands of trials do not show a thin far tail; a higher c helps.
MARGIN_TRIALS = 25  # A margin buys at most this many times the trials that an effective draw needs.
CHEAP_TRIAL, DEAR_TRIAL_SECONDS = 0.3, 1e-2  # The first is a share of a draw's other costs.


class Visits(NamedTuple):
    """A weighted sample of π, with the log W that a trial at each point would have."""

    x: Array
    log_ratios: Array
    mass: Array

    def mass_above(self, log_ratio: float) -> float:
        """Return the share of π where log W is higher than this."""
        return float(self.mass @ (self.log_ratios > log_ratio) / self.mass.sum())

    def unreached_mass(self, log_c: float, factor: float = UNREACHED) -> float:
        """Return the share of π that a chain with this constant seldom reaches."""
        return self.mass_above(log_c + np.log(factor))

    @classmethod
    def joined(cls, parts: "list[Visits]") -> "Visits":
        """Put samples together, with the masses that they have."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class Pricing:
    """What a chain's work costs.

    Attributes
    ----------
    trial_seconds, draw_seconds : float
        The cost of a trial, and all other costs as shared among the draws.
    margin : float
        Pay up to this multiple of the least cost for a higher c, even if the sample shows no need.
    is_cycled : bool
        Whether something other than c frees the chain from heavy weights.
    most_trials : float, optional
        A limit on trials per draw, in place of one that follows from their cost.
    log_rise : float
        Added to the chosen log c, where an inner fit needed as much.
    """

    trial_seconds: float
    draw_seconds: float
    margin: float = 1.0
    is_cycled: bool = False
    most_trials: float | None = None
    log_rise: float = 0.0

    @property
    def trial_limit(self) -> float:
        """The most trials that a draw may take."""
        affordable = np.clip(DRAW_ALLOWANCE / self.trial_seconds, *TRIAL_LIMITS)
        return self.most_trials or float(affordable)


@dataclass(frozen=True)
class Forecast:
    """A constant, and what it predicts of the chain.

    Attributes
    ----------
    trials, seconds : float
        For one draw, and for one effective draw.
    trials_per_ess : float
        E[W] / Z under π: the trials that are worth one draw in importance sampling.
    heavy_mass : float
        The share of π where a chain would stay for more than a few draws.
    log_rise : float
        By how much log c was raised past that choice, to reach mass that an audit found.
    """

    log_c: float
    log_evidence: float
    trials: float
    autocorrelation_time: float
    unreached_mass: float
    seconds: float
    trials_per_ess: float
    heavy_mass: float = 0.0
    log_rise: float = 0.0

    def missing(self, *masses: float) -> "Forecast":
        """Return the forecast, given other measurements of the unreached mass."""
        return replace(self, unreached_mass=float(max(self.unreached_mass, *masses)))

    def resting_on(self, effective_trials: float) -> "Forecast":
        """Return the forecast, allowing that a handful of trials cannot vouch for anything."""
        return self.missing(1 / effective_trials) if effective_trials < LEAST_VOUCHING else self


def choose_constant(
    visits: Visits, log_evidence: float, pricing: Pricing, log_c: float | None = None
) -> Forecast:
    """Choose c for effective draws per second, then raise it to near-independence if affordable.

    With ``log_c``, predict for that constant.
    """
    log_ratios = (visits.log_ratios - log_evidence).clip(*LOG_RATIOS)
    mass, edges = np.histogram(log_ratios, BINS, LOG_RATIOS, weights=visits.mass)
    ratios, mass = np.exp((edges[:-1] + edges[1:]) / 2)[mass > 0], mass[mass > 0] / mass.sum()
    most_trials = pricing.trial_limit
    log_constants = np.arange(LOWEST_LOG_C, np.log(most_trials), LOG_C_STEP)
    if log_c is not None:
        log_constants = np.clip([log_c - log_evidence], -FARTHEST_LOG_C, FARTHEST_LOG_C)
    chains = _Chains.under(np.exp(log_constants), ratios, mass, pricing)
    chains.seconds[1:][chains.trials[1:] > most_trials] = np.inf
    trials_per_ess = float(mass @ np.minimum(ratios, LARGEST_RATIO))
    best = chains.best(pricing, trials_per_ess)
    if log_c is None and pricing.log_rise:
        log_c = float(log_constants[best] + log_evidence + pricing.log_rise)
        return choose_constant(visits, log_evidence, pricing, log_c)
    log_c = float(log_constants[best] + log_evidence) if log_c is None else log_c
    return Forecast(
        log_c=log_c,
        log_evidence=log_evidence,
        trials=float(chains.trials[best]),
        autocorrelation_time=float(chains.times[best]),
        unreached_mass=visits.unreached_mass(
            log_c, CYCLED_UNREACHED if pricing.is_cycled else UNREACHED
        ),
        seconds=float(chains.seconds[best]),
        trials_per_ess=trials_per_ess,
        heavy_mass=float(chains.heavy_mass[best]),
        log_rise=pricing.log_rise,
    )


class _Chains(NamedTuple):
    """What is predicted under each of some rising constants."""

    trials: Array
    times: Array
    seconds: Array
    heavy_mass: Array

    @classmethod
    def under(cls, constants: Array, ratios: Array, mass: Array, pricing: Pricing) -> "_Chains":
        """Predict from a histogram of W / Z under π."""
        m = np.minimum(1, constants[:, None] / ratios)
        p = m @ mass
        above = p[:, None] - np.cumsum(mass * m, axis=1)
        leaving = (np.cumsum(mass) * m + np.maximum(above, 0)) / p[:, None]
        trials, times = constants / p, (2 / np.maximum(leaving, 1 / LONGEST_STAY) - 1) @ mass
        seconds = (trials * pricing.trial_seconds + pricing.draw_seconds) * times
        return cls(trials, times, seconds, (m < 1 / HEAVY) @ mass)

    def best(self, pricing: Pricing, trials_per_ess: float) -> int:
        """Start from the cheapest, and go up while a wish is unmet and within its price."""
        best = int(np.argmin(self.seconds))
        if pricing.is_cycled:
            wishes = [(self.times <= CYCLED_INDEPENDENCE.aim, CYCLED_INDEPENDENCE.price)]
        elif pricing.trial_seconds >= DEAR_TRIAL_SECONDS and self.times[best] < 2:
            wishes = [(self.times <= DEAR_INDEPENDENCE.aim, DEAR_INDEPENDENCE.price)]
        else:
            wishes = [
                (self.times <= NEAR_INDEPENDENCE.aim, NEAR_INDEPENDENCE.price),
                (self.heavy_mass < LIGHT_TAILS.aim, LIGHT_TAILS.price),
                (self.trials > MARGIN_TRIALS * trials_per_ess, pricing.margin),
            ]
            if pricing.trial_seconds < CHEAP_TRIAL * pricing.draw_seconds:
                wishes.append((self.trials > SPARE_TRIALS.aim, SPARE_TRIALS.price))
        for is_met, price in wishes:
            is_affordable = np.r_[self.seconds[1:] < price * self.seconds.min(), False]
            while not is_met[best] and is_affordable[best]:
                best += 1
        return best
