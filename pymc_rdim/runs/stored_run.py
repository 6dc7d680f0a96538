"""A run's envelope and draws in a checkpoint, and chains that go on from them."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pymc_rdim.calls.checkpoint import Checkpoint
from pymc_rdim.calls.evaluator import NotStored, digest
from pymc_rdim.calls.tasks import Row
from pymc_rdim.exact.chain import Draws
from pymc_rdim.exact.hybrid import Chain, new_chain
from pymc_rdim.fit.envelope import Envelope
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.runs.fitted import Fitted


def fit_once(
    checkpoint: Checkpoint,
    fit: Callable[[Envelope | None], Fitted],
    log_c: float | None,
    hints: Sequence[Array],
) -> Fitted:
    """Fit with the envelope that was stored for these settings, or fit one and store it."""
    name = f"envelope/{digest(repr(log_c), hints).hex()}"
    with tempfile.TemporaryDirectory(prefix="pymc_rdim-") as folder:
        path = Path(folder, "envelope.npz")
        for fields, (content,) in checkpoint.records(name):
            content.tofile(path)
            fitted = fit(Envelope.load(path))
            fitted.target.evaluations = fields["evaluations"]
            return fitted
        fitted = fit(None)
        fitted.envelope.save(path)
        fields = {"evaluations": fitted.target.evaluations}
        checkpoint.put_record(name, fields, [np.fromfile(path, np.uint8)])
    checkpoint.commit()
    return fitted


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

    def __init__(self, fitted: Fitted, rngs: list[Rng], checkpoint: Checkpoint | None) -> None:
        self._fitted, self._rngs, self._checkpoint = fitted, rngs, checkpoint
        # Draws go only with the envelope that made them.
        envelope = fitted.envelope
        identity = digest(str(len(rngs)), [np.array(envelope.log_c), envelope.landmarks])
        self._name = f"draws/{identity.hex()}/"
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
                if not np.allclose(x, batch["x"], rtol=1e-9, atol=0):
                    raise NotStored
        return chains

    def _made(self, origin: int, least_batch: int) -> list[Chain]:
        self._origin, self._least_batch = origin, least_batch
        problem, envelope, chains = self._fitted.problem, self._fitted.envelope, []
        for i, rng in enumerate(self._rngs):
            if origin:
                # Random numbers that the stored draws cannot have used.
                seeds = rng.bit_generator.seed_seq
                rng = np.random.default_rng([seeds.entropy, origin, i])  # type: ignore[attr-defined]
            chains.append(new_chain(problem, envelope, rng, least_batch))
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
        yield Round(*(fields[name] for name in Round._fields)), batches


def _part(draws: Draws, rows: slice) -> Draws:
    return {name: values[rows] for name, values in draws.items()}
