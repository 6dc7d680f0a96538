"""Attaching a checkpoint to a target, once it is shown to come from the same model and data."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import graph_inputs

from pymc_rdim.calls.checkpoint import Checkpoint
from pymc_rdim.calls.evaluator import digest
from pymc_rdim.model.reference import reference_density
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array

WITNESSES = 2  # Points at which the user's code is called again, to see that it is unchanged.


def _data_fingerprint(target: Target) -> str:
    """Hash the data as the user gave it, which no library upgrade rewrites."""
    model = target.model
    values = [v.get_value(borrow=True) for v in model.data_vars if hasattr(v, "get_value")]
    observed = graph_inputs([model.rvs_to_values[rv] for rv in model.observed_RVs])
    values += [v.data for v in observed if isinstance(v, Constant) and np.size(v.data) > 1]
    return hashlib.sha256(
        b"".join(sorted(digest("", [np.asarray(v, float)]) for v in values))
    ).hexdigest()


def _witnesses(target: Target, start: Array, scale: Array) -> tuple[Array, Array]:
    """Return a few ordinary points with positive density, and their log densities."""
    rng, found = np.random.default_rng(0), []
    for attempt in range(40):
        x = start + scale * rng.standard_normal(len(start)) * 0.3 / (1 + attempt)
        (logp,) = target.log_density(x[None])
        found += [(x, logp)] if np.isfinite(logp) else []
        if len(found) == WITNESSES:
            break
    return np.array([x for x, _ in found]), np.array([logp for _, logp in found])


@contextmanager
def resumed(target: Target, path: str | os.PathLike[str], seed: int | None) -> Iterator[int]:
    """Record the target's evaluations at a path, and replay those there; yield the run's seed."""
    space, before = target.space, target.evaluations
    header = {
        "variables": [
            [n, list(s), d] for n, s, d in zip(space.names, space.shapes, space.dtypes, strict=True)
        ],
        "data": _data_fingerprint(target),
        "seed": int(np.random.default_rng().integers(2**62)) if seed is None else seed,
    }
    with np.errstate(all="ignore"):
        # Also when resuming, because tasks are named in the order in which they are made.
        start = space.flatten(target.point)
        scale = reference_density(target, start)[0].scale
        if not Path(path).exists():
            header["points"], header["heights"] = (
                part.tolist() for part in _witnesses(target, start, scale)
            )
    with closing(Checkpoint(path, header)) as checkpoint:
        stored = checkpoint.header
        if stored["variables"] != header["variables"]:
            raise checkpoint.refusal(
                f"it is from another model, with variables {stored['variables']}"
            )
        if stored["data"] != header["data"]:
            raise checkpoint.refusal("it is from other data")
        if seed is not None and stored["seed"] != seed:
            raise checkpoint.refusal("it is from a run with another random_seed")
        logps = target.log_density(np.reshape(stored["points"], (-1, space.size)))
        # PyMC 5 works out constants such as log(3) in single precision, and PyMC 6 in double.
        if not np.allclose(logps, stored["heights"], rtol=1e4 * space.resolution, atol=1e-5):
            raise checkpoint.refusal(
                "the log density has changed, so it is from another model or other data (or the "
                "likelihood is noisy)"
            )
        target.evaluations, target.evaluator.checkpoint = before + len(logps), checkpoint
        try:
            yield stored["seed"]
        finally:
            target.evaluator.checkpoint = None
