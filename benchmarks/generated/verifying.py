"""Check a case's exact draws and log evidence against its PyMC model's own logp.

With p the model's density over the claimed evidence, and q any normalised density,

    E_p[ q / (p + q); A ] = E_q[ p / (p + q); A ]    for every event A

(Meng and Wong, 1996). The left side is taken over the claimed draws. Both sides are means of
bounded terms, so their difference has an honest standard error, and it is zero for every A only if
draws and evidence are both right. No sampler takes part.
"""

from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.special import expit

from benchmarks.generated import batches

WIDE_SHARE, WIDE_SCALE = 0.1, 3  # Of q, to reach mass that the claimed draws lack.
LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)  # The events lie between these quantiles of a coordinate.
FALSE_ALARM = 1e-4
MOST_MCSE = 0.2  # Past this, p and q overlap too little for agreement to mean anything.


@dataclass(frozen=True)
class Agreement:
    evidence_error: float  # The claimed log evidence less the model's, to first order.
    evidence_mcse: float
    worst_z: float
    allowed_z: float

    @property
    def holds(self):
        return self.worst_z < self.allowed_z and self.evidence_mcse < MOST_MCSE


class RoughFit:
    """A Gaussian and a wider one for the real columns, times a table for each integer column."""

    def __init__(self, rows, is_integer):
        self.is_real = ~is_integer
        reals = rows[:, self.is_real]
        self.mean = reals.mean(axis=0)
        self.root = np.linalg.cholesky((reals - self.mean).T @ (reals - self.mean) / len(rows))
        self.tables = {}
        for column in np.flatnonzero(is_integer):
            levels, counts = np.unique(rows[:, column], return_counts=True)
            self.tables[column] = stats.rv_discrete(values=(levels, counts / len(rows)))

    def draw(self, rng, n):
        rows = np.empty((n, len(self.is_real)))
        scales = np.where(rng.random((n, 1)) < WIDE_SHARE, WIDE_SCALE, 1)
        rows[:, self.is_real] = (
            self.mean + scales * rng.normal(size=(n, len(self.mean))) @ self.root.T
        )
        for column, table in self.tables.items():
            rows[:, column] = rng.choice(table.xk, n, p=table.pk)
        return rows

    def log_density(self, rows):
        z = np.linalg.solve(self.root, (rows[:, self.is_real] - self.mean).T)
        narrow = np.log1p(-WIDE_SHARE) + stats.norm.logpdf(z).sum(axis=0)
        wide = np.log(WIDE_SHARE) + stats.norm.logpdf(z, 0, WIDE_SCALE).sum(axis=0)
        integers = sum(table.logpmf(rows[:, column]) for column, table in self.tables.items())
        return np.logaddexp(narrow, wide) - np.log(np.diag(self.root)).sum() + integers


def verify(case, rng, n):
    """Compare n exact draws, and the exact evidence, with the model."""
    with case.precision():
        values = batches.unconstrained(case.model, case.variables(case.exact(2 * n)))
        training, exact = np.split(np.hstack([v.reshape(2 * n, -1) for v in values.values()]), 2)
        sizes = [v[0].size for v in values.values()]
        rough = RoughFit(training, np.repeat([v.dtype.kind == "i" for v in values.values()], sizes))
        rows = np.vstack([exact, rough.draw(rng, n)])
        blocks = zip(values.items(), np.split(rows, np.cumsum(sizes)[:-1], axis=1), strict=True)
        points = {var: b.reshape(v.shape).astype(v.dtype) for (var, v), b in blocks}
        log_p = batches.log_density(case.model, points)
    log_p = log_p - case.log_evidence - sum(part.log_prior_mass for part in case.parts.values())
    at_exact, at_rough = np.split(log_p - rough.log_density(rows), 2)
    terms = np.concatenate([expit(-at_exact), expit(at_rough)])

    def difference(event):
        left, right = np.split(terms * event, 2)
        return left.mean() - right.mean(), np.sqrt((left.var() + right.var()) / n)

    differences = [difference(True)]
    for column, cuts in zip(rows.T, np.quantile(training, LEVELS, axis=0).T, strict=True):
        band = np.searchsorted(cuts, column)
        differences += [difference(band == k) for k in np.unique(band)]
    # With one count's worth of error added, an event that is seldom weighed cannot raise an alarm.
    scores = [abs(gap) / (error + 1 / n) for gap, error in differences]
    error, mcse = np.array(differences[0]) / terms.mean()
    return Agreement(error, mcse, max(scores), stats.norm.isf(FALSE_ALARM / 2 / len(scores)))
