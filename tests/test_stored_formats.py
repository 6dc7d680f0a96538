"""Files written by earlier versions, one for each format version, still open."""

import hashlib
import io
import json
import lzma
import re
import shutil
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pymc as pm
import pytest

from benchmarks import missed
from pymc_rdim import Envelope
from pymc_rdim.calls.checkpoint import Checkpoint
from pymc_rdim.calls.spot_checks import Call
from pymc_rdim.calls.version1 import Continuation
from pymc_rdim.runs import fitted
from pymc_rdim.runs.options import FitOptions
from pymc_rdim.storage import TAGS, encode
from tests.calls.test_checkpoint import SPOT_CHECKS, act_as_a_later_release
from tests.fit.test_bridge import switch_times
from tests.reductions.test_populations import population
from tests.support import Recorder, assert_mean, drive, simulator_model, values

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("name", ["grouped", "classes", "discrete", "screened", "field"])
def test_envelope_version_1(name):
    envelope = Envelope.load(STORED / f"envelope_v1_{name}.npz")
    recorded = np.load(STORED / "log_h_at_landmarks.npz")[name]
    np.testing.assert_allclose(
        envelope.density.log_density(envelope.landmarks[:, :-1]), recorded, rtol=1e-6
    )


def contents(envelope):
    arrays = {}
    return encode(envelope, arrays), arrays


def resume(path, likelihood, draws):
    return drive(simulator_model(likelihood, shape=()), draws, checkpoint=path)


def test_checkpoint_version_1(tmp_path):
    path = Path(shutil.copy(STORED / "checkpoint_v1.db", tmp_path))
    with pytest.raises(ValueError, match="log density has changed"):
        resume(path, Recorder(centre=1.1), 300)
    idata = resume(path, Recorder(), 300)
    assert_mean(values(idata, "x")[..., 0], 0.9)
    np.testing.assert_array_equal(
        values(resume(path, again := Recorder(), 300), "x"), values(idata, "x")
    )
    assert len(again.seen) <= 2 * SPOT_CHECKS  # Those of the old file, and of its continuation.
    assert path.read_bytes() == (STORED / "checkpoint_v1.db").read_bytes()


def test_version_1_gives_the_functions_result_and_not_the_priors(tmp_path, caplog):
    # The file has hashes for arguments, so only the initial point is known to be in it. There it
    # holds -1 for the function, and -4.035 for the prior.
    origin, key = [np.zeros(2)], b"\x01" * 16
    old = Checkpoint(shutil.copy(STORED / "checkpoint_v1.db", tmp_path), {})
    with closing(old), closing(Continuation(old)) as continued:
        assert continued.get_call(key, "f", origin) is None
        continued.put_call(b"\x02" * 16, "f", Call(origin, [np.array(-1.0)]), 0.0)
        assert continued.get_call(key, "f", origin) == [-1.0]
    assert "version 1 checkpoint: 1 of its 83 stored results" in caplog.text


def version_1_of_this_release(folder, likelihood):
    """Return a version 1 file that holds the calls that today's fit makes."""
    path = shutil.copy(STORED / "checkpoint_v1.db", folder)
    resume(None, likelihood, 50)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("DELETE FROM results")
        for x in list(likelihood.seen):
            # The other task stands for a part of the model, which has the same arguments.
            for task, result in ((b"task 0", 0.0), (b"task 2", likelihood(x))):
                key, npy = hashlib.sha256(task + x.tobytes()).digest()[:16], io.BytesIO()
                np.save(npy, result)
                row = key, npy.getvalue(), zlib.crc32(key + npy.getvalue())
                database.execute("REPLACE INTO results VALUES (?, ?, ?)", row)
    return path


def test_version_1_saves_the_calls_that_are_asked_for_again(tmp_path, caplog):
    path, fresh, resumed = version_1_of_this_release(tmp_path, Recorder()), Recorder(), Recorder()
    np.testing.assert_array_equal(
        values(resume(path, resumed, 50), "x"), values(resume(None, fresh, 50), "x")
    )
    used = int(re.search(r"(\d+) of its", caplog.text)[1])
    assert used > 0.7 * len(fresh.seen)
    assert 0 < len(resumed.seen) + used - len(fresh.seen) < SPOT_CHECKS


def test_version_1_is_refused_once_a_failure_turns_out_mended(tmp_path):
    class Broken(Recorder):
        def __call__(self, x):
            return super().__call__(x) + (np.nan if x[0] > 2 else 0)

    with pytest.raises(ValueError, match="has changed"):
        resume(version_1_of_this_release(tmp_path, Broken()), Recorder(), 50)


def test_checkpoint_version_2_saves_its_fit_and_draws_under_another_release(tmp_path, monkeypatch):
    # The file holds a run of 50 draws in each chain.
    act_as_a_later_release(monkeypatch)
    path = shutil.copy(STORED / "checkpoint_v2.db", tmp_path)
    stored = resume(path, checks := Recorder(), 50)
    assert len(checks.seen) <= 2 * SPOT_CHECKS < stored.sample_stats.attrs["evaluations"] / 10
    idata = resume(path, likelihood := Recorder(), 300)
    np.testing.assert_array_equal(values(idata, "x")[:, :50], values(stored, "x"))
    assert len(likelihood.seen) < 1.1 * values(idata, "rdim_n_trials")[:, 50:].sum() + SPOT_CHECKS
    assert_mean(values(idata, "x")[..., 0], 0.9)
    with pytest.raises(ValueError, match="log density has changed"):
        resume(path, Recorder(centre=1.1), 50)


def stored_model(kind):
    """The models behind the files of version 2."""
    if kind == "population":
        return population()
    counts = np.arange(30) * 7 % 5 + np.arange(30) // 6
    with pm.Model() as model:
        mean = pm.Normal("mean")
        if kind == "latent":
            walk = (pm.HalfNormal("scale", 0.3) * pm.Normal("steps", shape=30)).cumsum()
            pm.Poisson("y", pm.math.exp(mean + walk), observed=counts)
        elif kind == "cycled":
            walk = (pm.HalfNormal("scale", 2) * pm.Normal("steps", shape=30)).cumsum()
            pm.Poisson("y", pm.math.exp(mean + walk), observed=counts * (counts > 5))
        elif kind == "labels":
            centres = pm.Normal("centres", mean, 5, shape=3)
            pm.NormalMixture("y", np.ones(3) / 3, centres, 0.5, observed=4 * (counts % 3) + 0.0)
        elif kind == "grouped":
            pm.Poisson("y", pm.math.exp(pm.Normal("own", mean, 0.3, shape=30)), observed=counts)
        elif kind == "states":
            pm.Normal("y", mean + 3 * pm.Bernoulli("label", 0.5, shape=30), observed=counts)
        else:
            pm.Normal("y", mean + pm.Normal("free", shape=30), observed=counts)
    return model


def test_a_checkpoint_of_a_latent_field_keeps_its_fit_and_draws(tmp_path):
    # The file holds 20 draws in each of two chains, which took 41,052 evaluations with the fit.
    path = tmp_path / "run.db"
    path.write_bytes(lzma.decompress((STORED / "checkpoint_v2_latent.db.xz").read_bytes()))
    stored, longer = (
        drive(stored_model("latent"), n, chains=2, checkpoint=path) for n in (20, 400)
    )
    first_and_last = [[1.083119108, 0.02888675], [0.452197576, 1.355278855]]
    np.testing.assert_allclose(values(stored, "mean")[:, [0, -1]], first_and_last, atol=1e-8)
    assert stored.sample_stats.attrs["evaluations"] == 41_052
    np.testing.assert_array_equal(values(longer, "steps")[:, :20], values(stored, "steps"))
    assert_mean(values(longer, "mean")[:, 20:], 0.661)


# The last two means are exact, and the others are from long runs.
@pytest.mark.parametrize(
    ("kind", "mean"),
    [
        ("latent", 0.661),
        ("cycled", -0.354),
        ("states", 2.315),
        ("labels", 0.426),
        ("population", 0.19),
        ("grouped", 1.3256),
        ("hybrid", 3.75),
    ],
)
def test_envelope_version_2_opens_whole_and_samples(kind, mean, tmp_path, monkeypatch):
    (envelope := Envelope.load(STORED / f"envelope_v2_{kind}.npz")).save(tmp_path / "again.npz")
    again, x = Envelope.load(tmp_path / "again.npz"), envelope.landmarks[:, :-1]
    np.testing.assert_array_equal(again.density.log_density(x), envelope.density.log_density(x))
    assert (again.log_c, again.path) == (envelope.log_c, envelope.path)
    # This holds the move, and every other field.
    np.testing.assert_equal(contents(again), contents(envelope))
    # Its hash is of another kind, so only a checkpoint could vouch for it.
    monkeypatch.setattr("pymc_rdim.runs.fitted.is_fitted_to", lambda *args: True)
    idata = drive(stored_model(kind), 300, envelope=envelope)
    assert values(idata, "rdim_log_c")[0, 0] == envelope.log_c
    assert_mean(values(idata, "mean"), mean)


def test_the_local_steps_of_a_version_2_path_become_a_move():
    envelope = Envelope.load(STORED / "envelope_v2_cycled.npz")
    move = envelope.move
    assert (envelope.path.steps, envelope.path.step_size) == (21, 1.0)
    assert (move.steps, move.step_size, move.cycles) == (4, 1.0, 1)
    np.testing.assert_allclose(move.stride, [[0.54786399]])


def test_groups_of_version_2_have_the_density_that_they_had():
    envelope = Envelope.load(STORED / "envelope_v2_grouped.npz")
    recorded = [3.43419517, -8.01480977, 2.43098537, 1.72457874]
    np.testing.assert_allclose(envelope.density.log_density(envelope.landmarks[:, :-1]), recorded)


def test_a_stored_population_envelope_is_a_head_start_for_a_new_fit(monkeypatch):
    envelope = Envelope.load(STORED / "envelope_v2_population.npz")
    monkeypatch.setattr(fitted, "fit", fit := Mock(wraps=fitted.fit))
    idata = drive(population(), 100, envelope=envelope)
    _, start, _ = fit.call_args.args
    assert start.head_start is envelope.density
    assert values(idata, "rdim_log_c")[0, 0] != envelope.log_c
    assert_mean(values(idata, "mean"), 0.19)


def test_envelope_version_3_opens_whole_and_samples(monkeypatch):
    envelope = Envelope.load(STORED / "envelope_v3_cycled.npz")
    assert envelope.is_hybrid and not envelope.report.scouts
    monkeypatch.setattr("pymc_rdim.runs.fitted.is_fitted_to", lambda *args: True)
    idata = drive(stored_model("cycled"), 300, envelope=envelope)
    assert values(idata, "rdim_log_c")[0, 0] == envelope.log_c
    assert_mean(values(idata, "mean"), -0.354)


@pytest.mark.slow
def test_envelope_version_4_opens_whole_and_samples(monkeypatch):
    envelope, case = Envelope.load(STORED / "envelope_v4_local_fits.npz"), missed.CASES["square"]
    assert envelope.is_hybrid and envelope.report.modes == 2 and envelope.report.scouts
    monkeypatch.setattr("pymc_rdim.runs.fitted.is_fitted_to", lambda *args: True)
    idata = drive(case.build(), 500, envelope=envelope)
    assert values(idata, "rdim_log_c")[0, 0] == envelope.log_c
    assert missed.verdict(case, idata) == "right"


def test_envelope_version_5_opens_whole_and_samples(monkeypatch):
    envelope, (model, mean, _) = Envelope.load(STORED / "envelope_v5_scan.npz"), switch_times()
    assert [len(sites.members) for sites in envelope.move.sites] == [24]
    monkeypatch.setattr("pymc_rdim.runs.fitted.is_fitted_to", lambda *args: True)
    idata = drive(model, chains=1, envelope=envelope)
    assert values(idata, "rdim_log_c")[0, 0] == envelope.log_c
    assert_mean(values(idata, "late"), mean)


def test_a_partial_hint_is_no_part_of_a_fits_name_in_an_older_checkpoint():
    whole, partial = np.ones(2), np.array([np.nan, 1.0])
    both = FitOptions(hints=[whole, partial])
    assert both.former_key() == FitOptions(hints=[whole]).key() != both.key()
    assert FitOptions(hints=[whole], effort=2.0).former_key() is None


def test_a_stored_file_pins_every_tag():
    """A tag is pinned by a file that holds it, or that is migrated to it."""
    paths = list(STORED.glob("envelope_*.npz"))
    headers = "".join(np.load(path)["header"].item() for path in paths)
    migrated = json.dumps([contents(Envelope.load(path))[0] for path in paths])
    assert set(re.findall(r'"class": "(\w+)"', headers + migrated)) == {*TAGS.values(), "Grouped"}
