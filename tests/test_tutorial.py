"""The figures that the tutorial quotes are right, and its code gives them."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp, softmax

from tests.support import assert_evidence, assert_mean, values

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"


def log_evidence(flow, share):
    """Integrate out the start and the fall in closed form, and the noise on a grid."""
    variances, axes = np.linalg.eigh(250**2 * (1 + np.outer(share, share)))
    noise, spacing = np.linspace(50, 400, 71, retstep=True)
    scales = np.sqrt(variances + noise[:, None] ** 2)
    likelihood = stats.norm.logpdf((flow - 1000) @ axes, 0, scales).sum(axis=1)
    return logsumexp(likelihood + stats.halfnorm.logpdf(noise, scale=200), b=spacing)


def test_the_tutorial_reaches_the_exact_answers_and_quotes_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = PAGE.read_text("utf-8"), {}
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    plt.close("all")
    year, flow, runs = names["year"], names["flow"], names["runs"]

    by_year = {first: log_evidence(flow, 1.0 * (first <= year)) for first in year[1:]}
    exact = {
        "sudden": logsumexp(list(by_year.values()), b=1 / len(by_year)),
        "gradual": log_evidence(flow, np.linspace(0, 1, len(year))),
    }
    for name, known in exact.items():
        assert_evidence(runs[name], known)
        quoted = re.search(rf"\| {name} \| −(\S+)", text)[1]
        assert -float(quoted) == pytest.approx(known, abs=0.005)

    probability = softmax(list(by_year.values()))[1899 - 1872]
    assert_mean(values(runs["sudden"], "first_low_year") == 1899, probability)
    assert f"1899 with probability about {probability:.2f}" in text
    assert set(re.findall(r"\]\((\S+\.png)\)", text)) == {p.name for p in tmp_path.glob("*.png")}
