"""The examples and every Python block in the docs run as a user would run them."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import pymc_rdim
from pymc_rdim.results import statistics

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if "__main__" in path.read_text()]
SLOW = {"beside_nuts", "planets", "population", "stochastic_volatility", "simulators"}


def cases(paths):
    marks = dict.fromkeys(SLOW, pytest.mark.pymc6_only)
    return [pytest.param(path, id=path.stem, marks=marks.get(path.stem, ())) for path in paths]


@pytest.mark.filterwarnings("ignore:.*(missing values|in cast)")
@pytest.mark.parametrize("path", cases(EXAMPLES))
def test_an_example_reaches_its_known_answer(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(path)])
    runpy.run_path(str(path), run_name="__main__")
    assert "±" in capsys.readouterr().out


@pytest.mark.parametrize("page", cases(PAGES))
def test_a_pages_code_runs_and_samples_soundly(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "import bambi" in page.read_text():
        pytest.importorskip("bambi")
    names = {"__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(block, names)
    plt.close("all")
    assert pymc_rdim.diagnose(names["idata"]).ok


def test_every_statistic_and_public_name_is_documented():
    pages = {name: (ROOT / "docs" / f"{name}.md").read_text() for name in ("statistics", "api")}
    assert not [
        n
        for n in statistics.REJECTION | statistics.INVOLUTIVE
        if f"`{n}`" not in pages["statistics"]
    ]
    assert not [name for name in pymc_rdim.__all__ if f"`{name}" not in pages["api"]]
