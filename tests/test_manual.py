"""The examples and every Python block in the docs run as a user would run them."""

import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest

import pymc_rdim
from pymc_rdim import storage
from pymc_rdim.exact.moves import Walkers
from pymc_rdim.fit import fit
from pymc_rdim.learning.learner import Learner
from pymc_rdim.results import statistics
from pymc_rdim.sampling import origins
from pymc_rdim.search import findings
from pymc_rdim.search.peaks.survey import Survey
from pymc_rdim.search.peaks.waves import climb_from_starts
from pymc_rdim.search.start import Start
from tests.support import assert_evidence, drive, posterior_of

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if "__main__" in path.read_text()]
SLOW = {"beside_nuts", "planets", "population", "stochastic_volatility", "simulators"}


def cases(paths):
    marks = dict.fromkeys(SLOW, pytest.mark.slow)
    return [pytest.param(path, id=path.stem, marks=marks.get(path.stem, ())) for path in paths]


def run_blocks(page):
    names = {"__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(block, names)
    return names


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
    names = run_blocks(page)
    plt.close("all")
    assert pymc_rdim.diagnose(names["idata"]).ok


def test_every_statistic_and_public_name_is_documented():
    pages = {name: (ROOT / "docs" / f"{name}.md").read_text() for name in ("statistics", "api")}
    constants = [value for name, value in vars(statistics).items() if name.isupper()]
    names = [*statistics.REJECTION, *statistics.INVOLUTIVE]
    names += [re.sub("_$", "_NAME", value) for value in constants if isinstance(value, str)]
    assert not [name for name in names if f"`{name}`" not in pages["statistics"]]
    assert not [name for name in pymc_rdim.__all__ if f"`{name}" not in pages["api"]]


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda p: p.stem
)
def test_links_and_source_paths_lead_somewhere(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
    for path in re.findall(r"`([\w/]+(?:\.py|/))`", text):
        assert (ROOT / path).exists() or (ROOT / "pymc_rdim" / path).exists(), path


@pytest.fixture
def contributed(monkeypatch):
    """The names in CONTRIBUTING.md, whose density must not join the stored format."""
    monkeypatch.setattr(storage, "TAGS", dict(storage.TAGS))
    return run_blocks(ROOT / "CONTRIBUTING.md")


def test_the_contributed_family_fits_a_posterior_of_its_shape(contributed):
    with pm.Model() as model:
        pm.Laplace("x", 1, 2, shape=3)
    posterior, rng = posterior_of(model), np.random.default_rng(0)
    found = findings.search(posterior, Start.of(posterior), rng)
    learner = Learner(found, rng, families=(contributed["double_exponential"],))
    learner.learn()
    _, heaviest = max(learner.mixture.core.parts(), key=lambda part: part[0])
    assert isinstance(heaviest, contributed["DoubleExponential"])
    assert abs(learner.pool.log_evidence) < 0.05


def test_the_contributed_reduction_gives_the_evidence(contributed, monkeypatch):
    monkeypatch.setattr(fit, "REDUCTIONS", (contributed["flattened"],))
    with pm.Model() as model:
        pm.Normal("x", pm.Normal("mean"), shape=2)
    kind = contributed["Flattened"]
    with mock.patch.object(kind, "price", autospec=True, side_effect=kind.price) as price:
        idata = drive(model)
    _, lift, _, _ = price.call_args.args
    assert origins[id(idata)].envelope.density is lift.density
    assert_evidence(idata, 0.0)


def test_the_contributed_searcher_finds_a_mirror_image(contributed):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", initval=1.0) ** 2, 0.1, observed=1.0)
    posterior, rng = posterior_of(model), np.random.default_rng(0)
    start = Start.of(posterior)
    survey = Survey(posterior, start, Walkers.at(posterior, start.points))
    climb_from_starts(survey, rng)
    assert len(survey.peaks) == 1
    contributed["climb_from_mirror_image"](survey, rng)
    assert sorted(round(peak.laplace.mean[0]) for peak in survey.peaks) == [-1, 1]
