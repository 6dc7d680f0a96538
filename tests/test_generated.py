"""The generated problems: their answers, their judge, and a few runs of the sampler on them."""

import json
import os
import signal
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from pytensor.graph import ancestors

import pymc_rdim
from benchmarks.generated import __main__ as command
from benchmarks.generated import cases, judging, running
from benchmarks.generated.parts import PARTS
from benchmarks.generated.respellings import Speller
from benchmarks.generated.verifying import verify

DRAWS = 4000


def case_of(*names, respellings=()):
    rng = np.random.default_rng(0)
    parts = {name: PARTS[name](rng) for name in names}
    return cases.spell(parts, dict.fromkeys(names, frozenset(respellings)), rng)


def agreement(case):
    return verify(case, np.random.default_rng(1), 4000)


def positive_only(draw):
    return lambda n: {"x": (x := draw(20 * n)["x"])[x > 0][:n]}


@pytest.mark.parametrize("name", PARTS)
def test_a_parts_answer_is_that_of_its_model(name):
    case = case_of(name)
    assert agreement(case).holds
    # Only a variable from `real` can take a shift, and only it or a walk can be non-centred.
    respelled = case_of(name, respellings={"non-centred"})
    assert case.parts[name].can_shift == bool(respelled.spellings)


@pytest.mark.parametrize(
    "respellings",
    [*({name} for name in cases.CHANCES), set(cases.CHANCES)],
    ids=lambda names: "+".join(sorted(names)),
)
def test_a_respelling_changes_the_model_and_keeps_the_answer(respellings):
    case = case_of("nested_counts", "hierarchy", respellings=respellings)
    assert len(case.spellings) >= len(respellings)
    assert agreement(case).holds


def test_a_walk_can_be_non_centred():
    assert agreement(case_of("random_walk", respellings=Speller.RESPELLINGS)).holds


def test_a_wrong_answer_does_not_agree_with_the_model():
    case = case_of("wall")
    part = case.parts["wall"]
    case.parts["wall"] = replace(part, log_evidence=part.log_evidence + 0.05)
    assert not agreement(case).holds
    case.parts["wall"] = replace(part, draw=lambda n: {"x": part.draw(n)["x"] + 0.05})
    assert not agreement(case).holds


def test_a_tied_model_has_no_independent_part():
    case = case_of("simplex", "integer", "banana", respellings={"tied", "non-centred"})
    parents = set(ancestors([case.model["banana_along"]]))
    assert {case.model["simplex_shares"], case.model["integer_size"]} <= parents


def test_a_seed_gives_one_case():
    first, again, other = (cases.generate(seed) for seed in (2, 2, 15))
    assert (first.spellings, first.log_evidence) == (again.spellings, again.log_evidence)
    assert first.log_evidence != other.log_evidence


def verdict(case, draws, ok=True, reliable=True, error=0.0, seconds=1, ess=DRAWS):
    evidence = SimpleNamespace(estimate=case.log_evidence + error, mcse=0.01, reliable=reliable)
    return judging.judge(case, draws, ess, SimpleNamespace(ok=ok), evidence, seconds)[0]


def test_the_judge_passes_exact_draws_even_if_each_is_repeated():
    case = case_of("sign", "simplex")
    assert verdict(case, case.exact(DRAWS), error=0.02) == "right"
    assert verdict(case, case.exact(DRAWS), seconds=21) == "slow"
    repeated = {
        part: {name: np.repeat(values, 5, axis=0) for name, values in draws.items()}
        for part, draws in case.exact(DRAWS // 5).items()
    }
    assert verdict(case, repeated, ess=DRAWS / 5) == "right"


def test_a_tail_that_is_seldom_visited_is_judged_by_the_runs_ess():
    case = case_of("wall")
    x = case.parts["wall"].draw(2 * DRAWS)["x"]
    draws = {"wall": {"x": x[x < np.quantile(x, 0.992)][:DRAWS]}}
    assert verdict(case, draws) == "silently wrong"
    assert verdict(case, draws, ess=500) == "right"


def test_a_missing_mode_is_silently_wrong_unless_it_is_flagged():
    case = case_of("sign")
    draws = {"sign": positive_only(case.parts["sign"].draw)(DRAWS)}
    assert verdict(case, draws) == "silently wrong"
    assert verdict(case, draws, ok=False) == "flagged"


def test_the_judge_sees_modes_that_are_wrong_only_together():
    case = case_of("sign", "angle")
    draws = case.exact(DRAWS)
    ranks = np.argsort(np.argsort(draws["sign"]["x"]))
    draws["angle"]["x"] = np.sort(draws["angle"]["x"])[ranks]
    off = judging.draws_off(case, draws, DRAWS)
    assert off and all(" with " in label for label in off)


def test_an_evidence_that_is_off_is_silently_wrong_unless_it_is_unreliable():
    case = case_of("sign")
    draws = case.exact(DRAWS)
    assert verdict(case, draws, error=0.05) == "silently wrong"
    assert verdict(case, draws, error=0.05, ok=False) == "silently wrong"
    assert verdict(case, draws, error=0.05, reliable=False) == "flagged"


def refuse(*args, **options):
    raise pymc_rdim.ModelError("Refused.")


def spin(*args, **options):
    while True:
        pass


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (refuse, "refused"),
        (spin, "slow"),
        (lambda **options: 1 / 0, "crashed"),
        (lambda **options: os.kill(os.getpid(), signal.SIGKILL), "crashed"),
    ],
)
def test_a_run_that_does_not_end_has_a_verdict(step, expected, monkeypatch):
    monkeypatch.setattr(pymc_rdim, "RejectionIndependenceMH", step)
    assert running.run(case_of("wall"), seed=0, cap=0.2)["verdict"] == expected


def test_the_command_runs_only_the_seeds_that_its_file_lacks(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pymc_rdim, "RejectionIndependenceMH", refuse)
    out = tmp_path / "generated.jsonl"
    out.write_text(json.dumps({"seed": 14, "verdict": "crashed"}) + "\n")
    command.run_seeds([14, 15], command.read(out), running.CAP_SECONDS, out)
    assert [json.loads(line)["seed"] for line in out.read_text().splitlines()] == [14, 15]
    assert "| refused | 1 | 15 |" in capsys.readouterr().out


@pytest.mark.parametrize("seed", [2, 14, 15])
def test_the_sampler_is_right_on_a_generated_case(seed):
    record = running.run(cases.generate(seed), seed)
    # "slow" depends on the machine; a run that was cut off has no ESS.
    assert record["verdict"] in ("right", "slow") and record["ess"], record


@pytest.mark.slow
def test_a_funnel_beside_a_black_box_is_followed_into_its_neck():
    record = running.run(cases.generate(2051), 1)
    assert record["verdict"] in ("right", "slow") and record["ess"], record


@pytest.mark.slow
@pytest.mark.parametrize("is_scanned", [True, False])
def test_a_light_mode_of_one_among_many_coordinates_is_not_passed_over(is_scanned, monkeypatch):
    if not is_scanned:
        monkeypatch.setattr("pymc_rdim.check.lines.LINES", 0)
    verdicts = [running.run(cases.generate(2014), seed)["verdict"] for seed in range(3)]
    assert ("silently wrong" in verdicts) != is_scanned
