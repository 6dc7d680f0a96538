"""Envelopes of every family, pickled, sent to other processes, and damaged."""

import json
import pickle

import numpy as np
import pytest

from pymc_rdim import Envelope, RejectionIndependenceMH
from tests.support import posterior_of, run, values
from tests.test_stored_formats import STORED, contents, stored_model

each_file = pytest.mark.parametrize(
    "path", sorted(STORED.glob("envelope_*.npz")), ids=lambda path: path.stem
)


@each_file
def test_a_pickle_holds_what_a_file_does(path):
    envelope = Envelope.load(path)
    copy = pickle.loads(pickle.dumps(envelope))
    np.testing.assert_equal(contents(copy), contents(envelope))
    np.testing.assert_equal(copy.sample(5, 0), envelope.sample(5, 0))


@pytest.mark.parametrize("kind", ["latent", "cycled", "states", "population"])
def test_one_that_reads_the_model_is_pickled_without_it(kind):
    posterior = posterior_of(stored_model(kind))
    envelope = Envelope.load(STORED / f"envelope_v2_{kind}.npz")
    bound = envelope.bound(posterior)

    def trials(envelope):
        with np.errstate(all="ignore"):
            return envelope.inner_loop(posterior).proposal.draw(np.random.default_rng(0), 8)

    before = trials(bound)
    pickled = pickle.dumps(bound)
    assert len(pickled) < 1.05 * len(pickle.dumps(envelope))
    np.testing.assert_equal(trials(pickle.loads(pickled).bound(posterior)), before)


@pytest.mark.parametrize(
    ("kind", "family"),
    [("latent", "Regional"), pytest.param("population", "emulated", marks=pytest.mark.slow)],
)
def test_spawned_workers_give_the_same_draws(kind, family):
    with stored_model(kind):
        step = RejectionIndependenceMH(rng=0)
        here, there = (
            run(step, 20, tune=5, **options) for options in ({}, {"cores": 2, "mp_ctx": "spawn"})
        )
    assert family in repr(step.envelope)
    np.testing.assert_allclose(values(here, "mean"), values(there, "mean"))


def assert_refused(path):
    with pytest.raises(ValueError, match="damaged"):
        Envelope.load(path)


@each_file
def test_damaged_bytes_are_refused_unless_they_held_nothing(path, tmp_path):
    envelope, damaged, rng = Envelope.load(path), tmp_path / "fit.npz", np.random.default_rng(0)
    envelope.save(damaged)
    whole = damaged.read_bytes()
    for length in (0, 3, len(whole) // 2, len(whole) - 1):
        damaged.write_bytes(whole[:length])
        assert_refused(damaged)
    for place in rng.integers(len(whole), size=12):
        damaged.write_bytes(whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :])
        try:
            loaded = Envelope.load(damaged)
        except ValueError as error:
            assert "damaged" in str(error)
        else:
            np.testing.assert_equal(contents(loaded), contents(envelope))


@each_file
def test_a_sound_archive_with_a_part_missing_is_refused(path, tmp_path):
    entries, damaged = dict(np.load(path)), tmp_path / "fit.npz"
    header = json.loads(entries["header"].item())
    density = header["envelope"]["fields"]["density"]
    for lost in ("header", "array0"):
        np.savez(damaged, **{name: entry for name, entry in entries.items() if name != lost})
        assert_refused(damaged)
    for changed in (density | {"class": "Unknown"}, density | {"fields": {}}):
        header["envelope"]["fields"]["density"] = changed
        np.savez(damaged, **entries | {"header": json.dumps(header)})
        assert_refused(damaged)
