"""Discrete states given φ, independent or in a Markov chain, drawn from their exact conditional.

If log π = Σ fₜ(sₜ₋₁, sₜ), given the hyperparameters φ, a backward pass sums out what lies ahead:

    βₜ₋₁(i) = Σⱼ exp fₜ(i, j) · βₜ(j),   P(sₜ = j | sₜ₋₁ = i) = exp fₜ(i, j) · βₜ(j) / βₜ₋₁(i).

The states are then drawn forwards, and the last β is the marginal density of φ. That is forward
filtering and backward sampling (Chib, 1996), with time reversed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import scipy

from pymc_rdim.densities.conditioned import Conditional
from pymc_rdim.densities.triangular.table import row_codes
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.target.terms import NOBODY
from pymc_rdim.numerics import Array, Rng, log_sum_exp
from pymc_rdim.storage import stored

DEPTH = 200.0  # No level is this many nats less likely than another, so h covers them all.
STATE_SECONDS = 5e-8  # For one entry of one state's table.


@stored("States", hyperparameters="shared", model=None)
@dataclass(frozen=True, eq=False)
class States(Conditional):
    """A sequence of states, each of which is one row of ``levels``.

    Attributes
    ----------
    hyperparameters : array of int
        The coordinates of φ.
    members : array of int, shape (state, integer)
        The coordinates of each state: one integer, or a vector of counts.
    collector : sparse array
        Adds the model's elementwise terms into one term for each state, which may involve the state
        before it, and a last one for φ alone.
    is_chain : bool
        Whether any does involve the state before.
    model : callable
        Gives the elementwise terms for rows of flat vectors.
    """

    kind = "states"

    hyperparameters: Array
    members: Array
    levels: Array
    collector: "scipy.sparse.csr_array"
    is_chain: bool
    term_cost: float
    model: Callable[[Array], Array] | None = None

    reads_model = True

    @property
    def lacks_model(self) -> bool:
        """Whether it has yet to be `bound`."""
        return self.model is None

    def bound(self, posterior: Posterior, hyperparameters: Array) -> "States":
        """Return it with the model's terms."""
        assert posterior.structure is not None
        return replace(self, model=posterior.structure.terms)

    @property
    def _entries(self) -> int:
        """The entries in a state's table, each of which takes one evaluation of the model."""
        return len(self.levels) ** 2 if self.is_chain else len(self.levels)

    @property
    def cost(self) -> float:
        """A rough count of seconds for one row."""
        return self._entries * (self.term_cost + STATE_SECONDS * len(self.members))

    @property
    def floats(self) -> int:
        """The memory that one row takes."""
        return self._entries * len(self.members) + self.collector.shape[1]

    def _terms(self, phi: Array) -> tuple[Array, Array]:
        """Return the states' terms, with shape (state, row, level before, level), and φ's own."""
        assert self.model is not None
        count, is_odd = len(self.levels), np.arange(len(self.members)) % 2 == 1
        x = np.empty((len(phi), len(self.hyperparameters) + self.members.size))
        x[:, self.hyperparameters] = phi
        tables = np.empty((len(self.members), len(phi), self._entries // count, count))
        # With the even states at one level and the odd at another, one evaluation gives an entry
        # of every state's table.
        for before, level in np.ndindex(tables.shape[2:]):
            even, odd = (before, level) if self.is_chain else (level, level)
            x[:, self.members] = self.levels[np.where(is_odd, odd, even)]
            terms = np.fmax(self.collector @ self.model(x).T, -np.inf)
            tables[is_odd, :, before, odd] = terms[:-1][is_odd]
            tables[~is_odd, :, odd if self.is_chain else 0, even] = terms[:-1][~is_odd]
        return tables, terms[-1]

    def _smoothed(self, phi: Array) -> tuple[Array, Array]:
        """Return log P(level | the level before, φ) in the shape of `_terms`, and log π(φ)."""
        tables, total = self._terms(phi)
        tops = tables.max(axis=(2, 3), keepdims=True)
        tables = np.fmax(tables - tops, -DEPTH)
        if self.is_chain:
            for state in range(len(tables) - 1, 0, -1):
                tables[state - 1] += log_sum_exp(tables[state], axis=2)[:, None]
        sums = log_sum_exp(tables, axis=3)
        # A chain's first state has gathered the sums of all the rest.
        summed = sums[0, :, 0] if self.is_chain else sums[:, :, 0].sum(axis=0)
        total = total + tops.sum(axis=0).ravel() + summed
        return tables - sums[..., None], total

    def log_marginal(self, phi: Array) -> Array:
        """Return the log density of each row of φ, with the states summed out."""
        return self._smoothed(phi)[1]

    def has_no_level(self, phi: Array) -> Array:
        """Say at which rows of φ, possible in themselves, some state can take no listed level."""
        tables, own = self._terms(phi)
        return np.isfinite(own) & np.isneginf(tables.max(axis=(2, 3))).any(axis=0)

    @property
    def owners(self) -> Array:
        """The later of the states that each elementwise term involves, or `NOBODY`."""
        rows = self.collector.tocsc().indices
        return np.where(rows == len(self.members), NOBODY, rows)

    def _log_probability(self, tables: Array, chosen: Array) -> Array:
        before = np.zeros_like(chosen)
        if self.is_chain:
            before[1:] = chosen[:-1]
        states, rows = np.ogrid[: chosen.shape[0], : chosen.shape[1]]
        return tables[states, rows, before, chosen].sum(axis=0)

    def draw(self, rng: Rng, phi: Array) -> tuple[Array, Array]:
        """Return one draw for each row, and its log density."""
        tables, rows = self._smoothed(phi)[0], np.arange(len(phi))
        uniform = rng.random((*tables.shape[:2], 1, 1))
        # The level that each state would take, after each level of the one before.
        options = np.count_nonzero(np.exp(tables[..., :-1]).cumsum(axis=3) < uniform, axis=3)
        chosen = options[..., 0].copy()
        if self.is_chain:
            for state in range(1, len(tables)):
                chosen[state] = options[state, rows, chosen[state - 1]]
        values = self.levels[chosen.T].reshape(len(phi), -1)
        return values + rng.uniform(-0.5, 0.5, values.shape), self._log_probability(tables, chosen)

    def log_density(self, phi: Array, latent: Array) -> Array:
        """Return the log density of each row."""
        codes = row_codes(np.rint(np.nan_to_num(latent)).reshape(-1, self.members.shape[1]))
        matches = codes.reshape(len(latent), -1, 1) == row_codes(self.levels)
        found = self._log_probability(self._smoothed(phi)[0], matches.argmax(axis=2).T)
        return np.where(matches.any(axis=2).all(axis=1), found, -np.inf)
