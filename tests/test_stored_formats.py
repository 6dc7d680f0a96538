"""Files written by earlier versions, one for each format version, still open."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from pymc_rdim import Envelope
from tests.support import Recorder, assert_mean, drive, simulator_model, values

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("name", ["grouped", "classes", "discrete", "screened", "field"])
def test_envelope_version_1(name):
    envelope = Envelope.load(STORED / f"envelope_v1_{name}.npz")
    recorded = np.load(STORED / "log_h_at_landmarks.npz")[name]
    np.testing.assert_allclose(
        envelope.density.log_density(envelope.landmarks[:, :-1]), recorded, rtol=1e-6
    )


def test_checkpoint_version_1(tmp_path):
    path, likelihood = shutil.copy(STORED / "checkpoint_v1.db", tmp_path), Recorder()
    idata = drive(simulator_model(likelihood, shape=()), 300, checkpoint=path)
    assert_mean(values(idata, "x")[..., 0], 0.9)
    # The initial point is among the stored results.
    assert np.abs(likelihood.seen).sum(axis=1).min() > 0
