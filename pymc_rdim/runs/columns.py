"""Named arrays of shape (chain, draw, ...) that grow in place, as draws can fill gigabytes."""

from collections.abc import Iterable

import numpy as np

from pymc_rdim.exact.chain import Draws

FIRST_ROOM = 4096  # Draws in each chain. A run may be told to make far more than its budget allows.


class Columns:
    """Room for a run's values or statistics."""

    def __init__(self) -> None:
        self.arrays: Draws = {}

    def write(self, start: int, batches: list[Draws], wanted: int) -> None:
        """Put in one batch for each chain, from this draw on, of a run that wants so many."""
        # Stored draws come with statistics that new ones lack, as those are the same for all.
        self.arrays = {name: self.arrays[name] for name in batches[0] if name in self.arrays}
        for name, first in batches[0].items():
            stop, old = start + len(first), self.arrays.get(name)
            if old is None or old.shape[1] < stop:
                room = max(stop, min(wanted, max(FIRST_ROOM, 2 * stop)))
                self.arrays[name] = np.empty((len(batches), room, *first.shape[1:]), first.dtype)
                if old is not None:
                    self.arrays[name][:, :start] = old[:, :start]
            for chain, batch in zip(self.arrays[name], batches, strict=True):
                chain[start:stop] = batch[name]

    def read(self, names: Iterable[str], length: int) -> Draws:
        """Return views of the first draws."""
        return {name: self.arrays[name][:, :length] for name in names}
