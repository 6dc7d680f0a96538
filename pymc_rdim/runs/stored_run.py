"""A run's envelope and draws in a checkpoint, and chains that go on from them."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pymc_rdim.calls.checkpoint import Checkpoint
from pymc_rdim.calls.evaluator import NotStored, digest
from pymc_rdim.calls.tasks import Row
from pymc_rdim.exact.chain import Chain, Draws
from pymc_rdim.fit.envelope import Envelope
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.results.statistics import completed
from pymc_rdim.runs.fitted import Fitted
from pymc_rdim.runs.options import FitOptions

ROUNDING = 1e-9  # Points that differ by no more than this, relatively, are the same.


def fit_once(
    checkpoint: Checkpoint, target: Target, options: FitOptions, fit: Callable[..., Fitted]
) -> Fitted:
    """Fit with the envelope that was stored for these options, or fit one and store it.

    ``fit`` is `fit_target` with its target and generator.
    """
    if not isinstance(options.envelope, Envelope | None):
        # The user's own h has no stored form. Its trials are replayed from the stored calls.
        return fit(options)
    name, start = f"envelope/{options.key()}", target.space.flatten(target.point)
    with tempfile.TemporaryDirectory(prefix="pymc_rdim-") as folder:
        path = Path(folder, "envelope.npz")
        for fields, (content,) in [*checkpoint.records(name), *_former_fits(checkpoint, options)]:
            if _is_from(start, fields):
                content.tofile(path)
                fitted = fit(replace(options, envelope=Envelope.load(path)), is_vouched=True)
                target.evaluations = fields["evaluations"]
                return fitted
        fitted = fit(options, is_vouched=(is_vouched := _has_made_draws(checkpoint, options)))
        if not (is_vouched or fitted.envelope.report.scouts):
            # The budget cut its check short. With a larger one, the stored calls take it further.
            return fitted
        fitted.envelope.save(path)
        fields = {"evaluations": target.evaluations, "start": start.tolist()}
        content = np.fromfile(path, np.uint8)
        checkpoint.put_record(f"{name}/{digest('', [start]).hex()}", fields, [content])
    checkpoint.commit()
    return fitted


def _former_fits(checkpoint: Checkpoint, options: FitOptions) -> list[Any]:
    key = options.former_key()
    records = checkpoint.records(f"envelope/{key}") if key else []
    return [record for record in records if "start" not in record[0]]


def _is_from(start: Array, fields: dict[str, Any]) -> bool:
    """Say whether a stored fit began at the model's initial point, which is a hint as well."""
    return np.allclose(fields.get("start", start), start, rtol=ROUNDING)


def _has_made_draws(checkpoint: Checkpoint, options: FitOptions) -> bool:
    """Say whether the envelope that the user gave is the one behind some stored draws."""
    envelope = options.envelope
    if envelope is None:
        return False
    if options.log_c is not None:
        envelope = replace(envelope, log_c=options.log_c)
    chain_counts = {len(arrays[0]) for _, arrays in checkpoint.records("draws/")}
    return any(checkpoint.records(_draws_name(envelope, count)) for count in chain_counts)


def _draws_name(envelope: Envelope, chains: int) -> str:
    """Return the prefix of stored draws, which go only with the envelope that made them."""
    return f"draws/{digest(str(chains), [np.array(envelope.log_c), envelope.landmarks]).hex()}/"


class Round(NamedTuple):
    """How every chain was advanced once.

    Attributes
    ----------
    origin : int
        The round at which these chains were made, with this ``least_batch``.
    burn, kept, later : int
        Transitions dropped, kept, and announced to follow.
    evaluations : int
        The run's total afterwards.
    """

    origin: int
    least_batch: int
    burn: int
    kept: int
    later: int
    evaluations: int


class Chains:
    """A run's chains, whose draws come from the checkpoint for as long as it has any.

    Attributes
    ----------
    unread : list
        For each stored round not yet handed out, its evaluations and each chain's draws.
    """

    def __init__(
        self, fitted: Fitted, rngs: list[Rng], checkpoint: Checkpoint | None, block_draws: int
    ) -> None:
        self._block_draws = block_draws
        self._fitted, self._rngs, self._checkpoint = fitted, rngs, checkpoint
        self._name = _draws_name(fitted.envelope, len(rngs))
        self._rounds = [] if checkpoint is None else list(_rounds(checkpoint, self._name))
        self._written = len(self._rounds)
        self.unread = [(made.evaluations, batches) for made, batches in self._rounds]
        self._chains: list[Chain] = []
        self._origin, self._least_batch = 0, fitted.least_batch

    def read(self, most: int) -> list[Draws]:
        """Return each chain's next stored draws."""
        evaluations, batches = self.unread.pop(0)
        self._fitted.target.evaluations = evaluations
        if len(batches[0]["x"]) > most:
            self.unread.insert(0, (evaluations, [_part(b, slice(most, None)) for b in batches]))
        return [_part(batch, slice(most)) for batch in batches]

    def run(self, burn: int, count: int, later: int, advance: Callable[[int], None]) -> list[Draws]:
        """Return each chain's new draws, once none is `unread`."""
        self._chains = self._chains or self._caught_up()
        batches = []
        for chain in self._chains:
            batches.append(_part(chain.run(burn + count, later), slice(burn, None)))
            advance(count)
        if self._checkpoint is not None:
            spent = self._fitted.target.evaluations
            made = Round(self._origin, self._least_batch, burn, count, later, spent)
            names = list(batches[0])
            arrays = [np.array([batch[name] for batch in batches]) for name in names]
            fields = made._asdict() | {"names": names}
            self._checkpoint.put_record(f"{self._name}{self._written}", fields, arrays)
            self._written += 1
        return batches

    def _caught_up(self) -> list[Chain]:
        """Return chains that stand where the stored draws end."""
        if self._rounds:
            target, last = self._fitted.target, self._rounds[-1][0]
            budget, target.budget = target.budget, np.inf
            try:
                with target.evaluator.replaying():
                    return self._replayed(last.origin, last.least_batch)
            except NotStored:
                # Another release, or another processor, made them. Any state is a valid start.
                pass
            finally:
                target.budget, target.evaluations = budget, last.evaluations
        return self._made(len(self._rounds), self._fitted.least_batch)

    def _replayed(self, origin: int, least_batch: int) -> list[Chain]:
        """Bring chains to the very state that they had, random numbers included."""
        chains = self._made(origin, least_batch)
        for made, batches in self._rounds[origin:]:
            for chain, batch in zip(chains, batches, strict=True):
                x = chain.run(made.burn + made.kept, made.later)["x"][made.burn :]
                if not np.allclose(x, batch["x"], rtol=ROUNDING, atol=0):
                    raise NotStored
        return chains

    def _made(self, origin: int, least_batch: int) -> list[Chain]:
        self._origin, self._least_batch = origin, least_batch
        chains = []
        for i, rng in enumerate(self._rngs):
            if origin:
                # Random numbers that the stored draws cannot have used.
                seeds = rng.bit_generator.seed_seq
                rng = np.random.default_rng([seeds.entropy, origin, i])  # type: ignore[attr-defined]
            chains.append(self._fitted.chain(rng, least_batch))
            chains[-1].block_draws = self._block_draws
            if origin:
                chains[-1].restart(self._rounds[origin - 1][1][i]["x"][-1])
        return chains


def stored_draws(checkpoint: Checkpoint) -> Iterator[Row]:
    """Yield batches of all the stored draws, each with their log densities."""
    for _, batches in _rounds(checkpoint, "draws/"):
        yield from ([batch["x"], batch["lp"]] for batch in batches)


def _rounds(checkpoint: Checkpoint, prefix: str) -> Iterator[tuple[Round, list[Draws]]]:
    for fields, arrays in checkpoint.records(prefix):
        chains = zip(*arrays, strict=True)
        batches = [dict(zip(fields["names"], columns, strict=True)) for columns in chains]
        made = Round(*(fields[name] for name in Round._fields))
        yield made, [{"x": b["x"], "lp": b["lp"], **completed(b)} for b in batches]


def _part(draws: Draws, rows: slice) -> Draws:
    return {name: values[rows] for name, values in draws.items()}
