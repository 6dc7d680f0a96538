"""Polynomials that stand in for the user's code, and envelopes that were fitted with them.

With whitened arguments z, their clipped values t, and b = z − t, a result or its log is

    polynomial(t) + linear part(b) − fall · |b|².

As in delayed acceptance (Christen and Fox, 2005), the stand-in only proposes: the true density
weighs every trial, so a poor polynomial costs calls and not exactness.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np

from pymc_rdim.errors import ModelError
from pymc_rdim.exact.proposals import POINT, Density, Path, Proposal
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.storage import stored

REACH = 3.5  # Standard deviations of the arguments, past which the polynomial is not trusted.


@stored("Emulator")
@dataclass(frozen=True, eq=False)
class Emulator:
    """For each subject, its result as a polynomial in its whitened arguments.

    Beyond `REACH` only the linear part goes on, so that no false mode lies there. Arguments and
    results have shape (subject, entry, row), and the arrays here broadcast or multiply with them.

    Attributes
    ----------
    fall : float
        How fast a result falls beyond `REACH`, as it must if it is a log likelihood.
    is_logged : array of bool
        Results whose log is the polynomial, so that they stay positive.
    """

    degree: int
    centre: Array
    whitener: Array
    coefficients: Array
    fall: float
    is_logged: Array

    @cached_property
    def _products(self) -> list[tuple[int, int]]:
        """For each monomial after the constant, the earlier one and the argument that make it."""
        factors, degrees = range(self.centre.shape[1]), range(self.degree + 1)
        found = (m for d in degrees for m in combinations_with_replacement(factors, d))
        numbers = {monomial: i for i, monomial in enumerate(found)}
        return [(numbers[monomial[:-1]], monomial[-1]) for monomial in numbers if monomial]

    def monomials(self, z: Array) -> Array:
        """Return the monomials of whitened arguments: the constant, the linear ones, the rest."""
        result = np.ones((len(z), len(self._products) + 1, z.shape[2]))
        for i, (earlier, argument) in enumerate(self._products, 1):
            np.multiply(result[:, earlier], z[:, argument], out=result[:, i])
        return result

    def _forward(self, arguments: Array) -> tuple[Array, Array, Array]:
        """Return the results, the monomials of t, and b."""
        z = self.whitener @ (arguments - self.centre)
        monomials = self.monomials(inside := z.clip(-REACH, REACH))
        beyond, linear = z - inside, self.coefficients[..., 1 : 1 + z.shape[1]]
        results = self.coefficients @ monomials + linear @ beyond
        if self.fall:
            results -= self.fall * (beyond**2).sum(axis=1, keepdims=True)
        return np.exp(results, out=results, where=self.is_logged), monomials, beyond

    def __call__(self, arguments: Array) -> Array:
        """Return the results."""
        return self._forward(arguments)[0]

    def pulled_back(self, arguments: Array, slopes: Array) -> Array:
        """Return a function's gradient in the arguments, given its gradient in the results."""
        results, monomials, beyond = self._forward(arguments)
        slopes, linear = np.where(self.is_logged, results, 1.0) * slopes, 1 + beyond.shape[1]
        pulled = self.coefficients.swapaxes(1, 2) @ slopes
        outside = pulled[:, 1:linear] - 2 * self.fall * beyond * slopes.sum(axis=1, keepdims=True)
        # The chain rule, from the highest monomials down to the linear ones.
        for i in reversed(range(linear, len(self._products) + 1)):
            earlier, argument = self._products[i - 1]
            pulled[:, earlier] += pulled[:, i] * monomials[:, 1 + argument]
            pulled[:, 1 + argument] += pulled[:, i] * monomials[:, earlier]
        return self.whitener.swapaxes(1, 2) @ np.where(beyond == 0, pulled[:, 1:linear], outside)


@stored("Emulated", model=None)
@dataclass(frozen=True, eq=False)
class Emulated(Density):
    """A density that was fitted to a model with an emulator in place of the user's code.

    Its paths run on that ``model``; the true density alone weighs where they end.
    """

    kind = "emulated"

    base: Density
    emulator: Emulator
    model: Posterior | None = None

    @property
    def cost(self) -> float:
        """A rough count of seconds to evaluate one point."""
        return self.base.cost

    def sample(self, rng: Rng, size: int) -> Array:
        """Return independent draws, one in each row."""
        return self.base.sample(rng, size)

    def log_density(self, x: Array) -> Array:
        """Return the log density of each row."""
        return self.base.log_density(x)

    def bound(self, posterior: Posterior) -> "Emulated":
        """Return it with the emulated model."""
        if self.model is not None:
            return self
        if posterior.structure is None or posterior.structure.subjects is None:
            raise ModelError("The envelope emulates calls that this model does not make.")
        model = posterior.structure.subjects.emulated(self.emulator)
        model = replace(model, angle_centre=posterior.angle_centre)
        return replace(self, base=self.base.bound(model), model=model)

    def proposal(self, posterior: Posterior, path: Path = POINT) -> Proposal:
        """Return the emulated model's own trials."""
        assert self.model is not None
        return self.base.proposal(self.model, path)

    def as_head_start(self, coordinates: Array | None = None) -> Density | None:
        """Return the base's."""
        return self.base.as_head_start(coordinates)

    def __str__(self) -> str:
        return f"{self.base}, emulated"
