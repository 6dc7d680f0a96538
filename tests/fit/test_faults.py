"""A reduction that does not hold is passed over, but a fault in our own code is raised."""

from unittest.mock import Mock

import numpy as np
import pytest

from pymc_rdim import ModelError, fit_envelope
from tests.support import assert_mean, drive, values
from tests.test_stored_formats import stored_model

PLACES = {
    "find_groups": TypeError,
    "GroupLaplace.conditional": ValueError,
    "GroupLaplace.log_marginal": IndexError,
    "IndependentGroups.lift": AssertionError,
    "_GroupMove.sweep": TypeError,
    "IndependentGroups.price": AttributeError,
}


def break_at(place, error, monkeypatch):
    broken = Mock(side_effect=error)
    monkeypatch.setattr(f"pymc_rdim.reductions.groups.reduction.{place}", broken)
    return broken


@pytest.mark.parametrize(("place", "error"), PLACES.items())
def test_our_own_fault_is_not_swallowed(place, error, monkeypatch):
    break_at(place, error("a slip"), monkeypatch)
    with pytest.raises(error, match="a slip"):
        fit_envelope(model=stored_model("grouped"), rng=0)


@pytest.mark.parametrize("error", [ModelError, np.linalg.LinAlgError])
def test_a_reduction_that_does_not_hold_is_passed_over(error, monkeypatch):
    broken = break_at("IndependentGroups.lift", error("not this way"), monkeypatch)
    assert_mean(values(drive(stored_model("grouped")), "mean"), 1.3256)
    assert broken.called
