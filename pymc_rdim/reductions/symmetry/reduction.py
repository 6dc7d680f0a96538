"""Fitting one labelling of a posterior, with each phase's circle cut where there is least mass.

K exchangeable labels give every mode K! copies (Stephens, 2000). The inner posterior holds only the
ordered one, times K!, so its weights are those of the whole, and its trials are relabelled at
random.
"""

from dataclasses import dataclass, replace
from itertools import permutations, product

import numpy as np

from pymc_rdim.budgets import POOR_MASS
from pymc_rdim.densities.defensive import DefensiveMixture
from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.densities.student.fit import fit_student, robust_scale
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.learning.audit import LIGHT, Audit, AuditPlan, Explorer
from pymc_rdim.learning.candidate import Candidate
from pymc_rdim.learning.learner import Learner
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.reductions.reduction import Lift, Reduction
from pymc_rdim.reductions.symmetry.density import Symmetrised, Symmetry, on_torus
from pymc_rdim.search.first_round import least_round
from pymc_rdim.search.peaks.symmetries import Labels
from pymc_rdim.search.start import Findings, Start
from pymc_rdim.search.walkers.settling import fill_peaks, seed_peaks, travelled

CUTS, KERNEL_CONCENTRATION = 128, 3  # Places on a circle, and the von Mises kernel that rates them.
TIGHTER = 0.6  # Two phases are combined if that cuts one's variance to this share.
# Local moves cannot pass between labellings, so a higher c must reach what the rounds left. It
# rises by a factor in this range, and by more the nearer the inner fit is to being poor.
RISES, RISE_WHEN_POOR = (1.5, 5.0), 4.0


def one_labelling(findings: Findings, rng: Rng) -> "OneLabelling":
    """Return the reduction for a search that found labels or phases."""
    posterior, survey = findings.posterior, findings.symmetric
    assert survey is not None
    seeds = seed_peaks(survey, rng)
    points = [np.vstack(pair) for pair in zip(seeds.starts, seeds.clouds, strict=True)]
    symmetry = _suited_to(points, survey.labels, survey.phases)

    def evaluate(y: Array) -> Array:
        x, log_ratio = symmetry.backward(y)
        return posterior.raw_log_density(x) - log_ratio

    def mapped(groups: list[Array]) -> list[Array]:
        return [symmetry.forward(x)[0] for x in groups]

    def travel(y: Array) -> Array | None:
        x = travelled(posterior, symmetry.backward(y)[0], rng)
        return None if x is None else symmetry.forward(x)[0]

    (starts,) = mapped([survey.start.points])
    inner = posterior.restricted(np.arange(posterior.size), evaluate).centred_on(starts[0])
    seeds = seeds._replace(starts=mapped(seeds.starts), clouds=mapped(seeds.clouds))
    start = Start(starts, findings=fill_peaks(inner, seeds, findings.report, rng, travel))
    return OneLabelling(posterior, inner, start, symmetry, findings)


@dataclass(frozen=True, eq=False)
class OneLabelling(Reduction):
    """The posterior in a symmetry's coordinates, and the search's ``sketch`` of it in its own."""

    symmetry: Symmetry
    sketch: Findings

    def lift(self, inner: Candidate | None, rng: Rng) -> Lift | None:
        """Share the inner density equally among the labellings."""
        assert inner is not None
        posterior, count = self.posterior, LIGHT.at(self.posterior.cost)
        walkers = self._whole(inner.learned[1].draws(2 * count, rng, least=count))
        move = Explorer(posterior, walkers.x, fit_student(walkers.x).frame, least_reals=np.inf)
        plan = AuditPlan(walkers, np.zeros(2 * count), move, count)
        density = Symmetrised(inner.density, self.symmetry)
        return Lift(posterior, inner, density, plan, inner.forecast.log_evidence)

    def price(self, lift: Lift, found: Audit, rng: Rng) -> Candidate | None:
        """Raise the inner fit's c, and measure what is still unreached."""
        inner = lift.inner
        assert inner is not None
        rise = np.clip(RISE_WHEN_POOR * inner.forecast.unreached_mass / POOR_MASS, *RISES)
        log_c = inner.forecast.log_c + float(np.log(rise))
        learner = Learner(Findings(inner.posterior, *inner.learned, inner.search), rng)
        audits = [found] if inner.audit is None else [found, inner.audit]
        forecast = learner.forecast_for(inner.density, log_c)
        forecast = forecast.missing(*(audit.visits.unreached_mass(log_c) for audit in audits))
        draws = self._whole(inner.draws)
        draws = draws._replace(x=self.symmetry.shuffled(draws.x, rng))
        search = replace(inner.search, modes=inner.search.modes * self.symmetry.copies)
        mixture = DefensiveMixture(Mixture.of([(1.0, lift.density)]), self.sketch.mixture.modes)
        self.sketch.pool.add(mixture.density, least_round(self.posterior, mixture))
        candidate = Candidate(self.posterior, lift.density, forecast, draws, search)
        return replace(
            candidate, mixture=mixture, pool=self.sketch.pool, has_copies=search.modes > 1
        )

    def _whole(self, walkers: Walkers) -> Walkers:
        x, log_ratio = self.symmetry.backward(walkers.x)
        return Walkers(x, walkers.logp + log_ratio)


def _suited_to(groups: list[Array], labels: Labels | None, phases: Array) -> Symmetry:
    """Return a map that suits these points of each mode, whose labels are in order."""
    margins, x = np.empty(0), np.concatenate(groups)
    if labels is not None:
        phases = np.setdiff1d(phases, labels.keys)
        # A wider margin would bend the narrower of two neighbours.
        widths = robust_scale(groups[0][:, labels.keys], np.ones(len(groups[0])))[1]
        margins = np.minimum(widths[:-1], widths[1:]) / 2
    shear = _unwinding([on_torus(group[:, phases]) for group in groups])
    # Each circle is cut where a kernel estimate finds the fewest points.
    cuts, shares = np.arange(CUTS) / CUTS, on_torus(x[:, phases]) @ shear
    crowding = np.exp(KERNEL_CONCENTRATION * np.cos(2 * np.pi * (shares[..., None] - cuts))).sum(
        axis=0
    )
    return Symmetry(labels, margins, phases, shear, -cuts[crowding.argmin(axis=1)])


def _unwinding(groups: list[Array]) -> Array:
    """Replace a phase by its sum or difference with another, where only that is well known."""

    def scatter(column: Array) -> float:
        """Return the circular variance within the modes, summed over the points."""
        return sum(len(g) - abs(np.exp(2j * np.pi * g @ column).sum()) for g in groups)

    shear = np.eye(groups[0].shape[1])
    for (i, j), sign in product(permutations(range(len(shear)), 2), (1, -1)):
        if scatter(mixed := shear[:, i] + sign * shear[:, j]) < TIGHTER * scatter(shear[:, i]):
            shear[:, i] = mixed
    return shear
