"""Attaching a checkpoint to a target, once it is shown to come from the same model and data.

A run sees its model only through the log density at the points that it asks for. If that is the
same now at all of them, the stored envelope and draws are as good as new.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

import numpy as np

from pymc_rdim.calls.checkpoint import PENDING_BYTES, Checkpoint
from pymc_rdim.calls.evaluator import NotStored, digest
from pymc_rdim.calls.spot_checks import BULKY_BYTES, choose, spot_checks
from pymc_rdim.calls.tasks import CallFailed, Row
from pymc_rdim.calls.version1 import Continuation
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array
from pymc_rdim.runs.identity import same_log_densities
from pymc_rdim.runs.options import MOST_SEEDS
from pymc_rdim.runs.stored_run import stored_draws

SAMPLED_NUMBERS = 256  # With no user code, points are too many to keep: this much of each batch.
LEAST_BULKY_BATCH = 16  # Bulky calls are made a few at a time, but enough to keep workers busy.
MOVED_BOUND_CHECKS = 8  # Of the points that the prior has come to allow, this many are evaluated.


class _StoredPoint(NamedTuple):
    logp: float
    is_allowed: bool  # By the prior, so that it counted as an evaluation.


class ResumableTarget(Target):
    """A target that can record its evaluations in a checkpoint."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._checkpoint: Checkpoint | None = None
        # Densities that the stored calls cannot give again, as those were bulky.
        self._batches: dict[bytes, Row] = {}
        self._points: dict[bytes, _StoredPoint] = {}
        super().__init__(*args, **kwargs)
        self._in_density = set(self.evaluator.functions)

    def log_density(self, x: Array) -> Array:
        """Return the unnormalised log density of each row. It may hold NaN."""
        checkpoint = self._checkpoint
        if checkpoint is None or self.evaluator.forgetful or not len(x):
            return super().log_density(x)
        if not self.is_opaque:
            logp = super().log_density(x)
            if not self.evaluator.is_replaying:
                rows = _sampled(logp, max(1, SAMPLED_NUMBERS // self.space.size))
                _record(checkpoint, x[rows], logp[rows], logp[rows] > -np.inf)
            return logp
        size = len(x)
        if checkpoint.call_bytes > BULKY_BYTES:
            size = max(LEAST_BULKY_BATCH, PENDING_BYTES // 2 // checkpoint.call_bytes)
        return np.concatenate(
            [self._recalled(checkpoint, x[i : i + size]) for i in range(0, len(x), size)]
        )

    def _recalled(self, checkpoint: Checkpoint, x: Array) -> Array:
        if (batch := self._batches.get(digest("", [x]))) is not None:
            self.evaluations += int(np.count_nonzero(batch[2]))
            return batch[1].copy()
        found = [self._points.get(row.tobytes()) for row in x]
        logp = np.array([point.logp if point else np.nan for point in found])
        self.evaluations += len([point for point in found if point and point.is_allowed])
        if (new := np.array([point is None for point in found])).any():
            x = x if new.all() else x[new]
            with checkpoint.holding_bulky():
                logp[new] = super().log_density(x)
                _record(checkpoint, x, logp[new], self.prior_allows(x))
        return logp

    @contextmanager
    def resumed(self, path: str | os.PathLike[str], seed: int | None) -> Iterator[Checkpoint]:
        """Check the file at a path against the model, or make one, and record to it."""
        space, evaluator = self.space, self.evaluator
        variables = zip(space.names, map(list, space.shapes), space.dtypes, strict=True)
        header = {
            "variables": [list(variable) for variable in variables],
            "seed": int(np.random.default_rng().integers(MOST_SEEDS)) if seed is None else seed,
        }
        spent, budget, self.budget = self.evaluations, self.budget, np.inf
        with ExitStack() as stack:
            checkpoint = stack.enter_context(closing(Checkpoint(path, header)))
            _require_same_run(checkpoint, header, is_seeded=seed is not None)
            if checkpoint.header["version"] == 1:
                x = np.reshape(checkpoint.header["points"], (-1, space.size))
                logp = np.array(checkpoint.header["heights"])
                self._require_same(checkpoint, self._afresh(x), logp, logp.max(initial=-np.inf))
                header["seed"] = checkpoint.header["seed"]
                checkpoint = stack.enter_context(closing(Continuation(checkpoint)))
                _require_same_run(checkpoint, header, is_seeded=True)
            changed = self._changed_functions(checkpoint)
            if changed & self._in_density:
                raise checkpoint.refusal(
                    "the function gives other results at stored points, so the log density has "
                    "changed (or it is noisy, and needs noisy=True)"
                )
            try:
                evaluator.checkpoint, evaluator.stored = checkpoint, set(evaluator.functions)
                with np.errstate(all="ignore"):
                    self._check_densities(checkpoint)
                # What is left feeds only Deterministics, which are always computed anew.
                for name in changed:
                    checkpoint.forget_calls(name)
                self._checkpoint, self.evaluations, self.budget = checkpoint, spent, budget
                yield checkpoint
            finally:
                self._checkpoint = evaluator.checkpoint = None

    def _changed_functions(self, checkpoint: Checkpoint) -> set[str]:
        earlier = {name: spot_checks(checkpoint.calls(name)) for name in self.evaluator.functions}
        try:
            with np.errstate(all="ignore"):
                return self.evaluator.changed_functions(earlier)
        except CallFailed as failure:
            failure.error.add_note(f"It was called again at a point stored in {checkpoint.path}.")
            raise failure.error from None

    def _check_densities(self, checkpoint: Checkpoint) -> None:
        """Compute every stored density again, from the stored calls and the model as it is now."""
        batches = [arrays for _, arrays in checkpoint.records("densities/")]
        if not self.is_opaque:
            batches += [[x, logp, logp > -np.inf] for x, logp in stored_draws(checkpoint)]
        best = max((np.fmax(logp, -np.inf).max() for _, logp, _ in batches), default=0.0)
        for batch in batches:
            try:
                with self.evaluator.replaying():
                    self._require_same(checkpoint, self.log_density(batch[0]), batch[1], best)
            except NotStored:
                self._batches[digest("", [batch[0]])] = batch
        if not self._batches:
            return
        # For these, bounds are checked at every point, and the whole density at a few.
        x, logp, allowed = map(np.concatenate, zip(*self._batches.values(), strict=True))
        is_moved = self.prior_allows(x) != allowed
        rows = choose(np.nan_to_num(x[allowed]), logp[allowed]) if allowed.any() else []
        newly_allowed = np.flatnonzero(is_moved & ~allowed)[-MOVED_BOUND_CHECKS:]
        rows = np.r_[np.flatnonzero(allowed)[rows], newly_allowed]
        self._require_same(checkpoint, np.where(is_moved, -np.inf, logp), logp, best)
        self._require_same(checkpoint, self._afresh(x[rows]), logp[rows], best)
        points = map(_StoredPoint, logp.tolist(), allowed.tolist())
        self._points = dict(zip((row.tobytes() for row in x), points, strict=True))

    def _afresh(self, x: Array) -> Array:
        with self.evaluator.forgetting(), np.errstate(all="ignore"):
            return self.log_density(x)

    def _require_same(self, checkpoint: Checkpoint, new: Array, old: Array, best: float) -> None:
        if not same_log_densities(new, old, best, self.space.resolution):
            raise checkpoint.refusal(
                "the log density has changed, so it is from another model or other data"
            )


def _require_same_run(checkpoint: Checkpoint, header: dict[str, Any], is_seeded: bool) -> None:
    stored = checkpoint.header
    if stored["variables"] != header["variables"]:
        raise checkpoint.refusal(f"it is from another model, with variables {stored['variables']}")
    if is_seeded and stored["seed"] != header["seed"]:
        raise checkpoint.refusal("it is from a run with another random_seed")


def _record(checkpoint: Checkpoint, x: Array, logp: Array, allowed: Array) -> None:
    checkpoint.put_record(f"densities/{digest('', [x]).hex()}", {}, [x, logp, allowed])


def _sampled(logp: Array, count: int) -> Array:
    """Return up to ``count`` rows with positive density, and as many without."""
    is_positive = logp > -np.inf
    kinds = np.flatnonzero(is_positive), np.flatnonzero(~is_positive)
    return np.concatenate([rows[:: 1 + len(rows) // count] for rows in kinds])
