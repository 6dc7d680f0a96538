"""Bambi builds its model after the user has made the step."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from pymc_rdim import RejectionIndependenceMH, compare, diagnose, log_marginal_likelihood
from tests.support import SIGMAS, values

bmb = pytest.importorskip("bambi")


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=160), np.arange(160) % 8
    mean = np.exp(1 + 0.8 * x)
    return pd.DataFrame(
        {
            "x": x,
            "group": group.astype(str),
            "y": 0.8 * x + rng.normal(size=8)[group] + rng.normal(size=160),
            "count": rng.negative_binomial(3, 3 / (3 + mean)),
            "grade": pd.cut(
                0.8 * x + rng.logistic(size=160), [-99, -1, 0, 1, 99], labels=[*"abcd"]
            ),
        }
    )


def fit(model):
    options = {"chains": 2, "cores": 1, "random_seed": 1, "progressbar": False}
    return model.fit(step=RejectionIndependenceMH(), **options)


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("y ~ x + (1|group)", "gaussian"),
        ("grade ~ 0 + x", "cumulative"),
        ("count ~ x", "negativebinomial"),
    ],
)
def test_a_family_is_sampled(data, formula, family):
    idata = fit(bmb.Model(formula, data, family=family))
    assert diagnose(idata).trusted == {"means": True, "tails": True, "evidence": True}
    slope = values(idata, "x")
    assert abs(slope.mean() - 0.8) < 3 * slope.std() < 0.6


def test_two_formulas_are_compared(data):
    priors = {name: bmb.Prior("Normal", mu=0, sigma=1) for name in ("Intercept", "x")}
    models = {f: bmb.Model(f, data, priors=priors | {"sigma": 1.5}) for f in ("y ~ x", "y ~ 0 + x")}
    runs = {formula: fit(model) for formula, model in models.items()}
    # Bambi centres the predictors if there is an intercept.
    x, table = data.x.to_numpy(), compare(runs)
    designs = np.column_stack([np.ones(160), x - x.mean()]), x[:, None]
    for formula, design in zip(models, designs, strict=True):
        known = stats.multivariate_normal(cov=design @ design.T + 2.25 * np.eye(160)).logpdf(data.y)
        row = table.loc[formula]
        assert abs(row.log_evidence - known) < SIGMAS * row.log_evidence_mcse
        again = log_marginal_likelihood(runs[formula], model=models[formula])
        assert abs(again.estimate - known) < SIGMAS * again.mcse
