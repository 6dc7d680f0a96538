"""What a model's graph shows beyond its log density. The reductions are built on it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from pymc_rdim.numerics import Array

if TYPE_CHECKING:
    from pymc_rdim.exact.target.posterior import Posterior


class Split(Protocol):
    """A model seen as hyperparameters φ and a latent vector θ. Each method takes rows of them.

    The terms that are not Gaussian in θ see it only through *predictors* u, linear in θ given φ.

    Attributes
    ----------
    hyperparameters, latent : array of int
        Their coordinates in the flat vector.
    is_gaussian : bool
        Whether the model is exactly Gaussian in θ given φ.
    """

    hyperparameters: Array
    latent: Array
    is_gaussian: bool

    @property
    def previous(self) -> Array:
        """For each entry of θ, the one before it in a running sum that the graph shows, or −1."""

    @property
    def blocks(self) -> Array | None:
        """For each entry of u, the number of its tensor; None unless `scores` depends on φ."""

    def predictors(self, phi: Array, latent: Array) -> Array:
        """Return u. It has no columns if the model is Gaussian given φ."""

    def scores(self, phi: Array, predictors: Array) -> Array:
        """Return the gradient in u of the terms that are not Gaussian."""

    def slopes(self, phi: Array, latent: Array, scores: Callable[[Array], Array]) -> Array:
        """Return the gradient in θ of the log density, with this function in place of `scores`."""


class Subjects(Protocol):
    """A model's calls to the user's code, each of which is one subject's, with few arguments."""

    @property
    def is_added(self) -> bool:
        """Whether the results are log likelihoods."""

    def calls(self, x: Array) -> tuple[Array, Array]:
        """Return arguments and results, of shape (subject, entry, row), at rows just evaluated."""

    def emulated(self, emulator: Any) -> "Posterior":
        """Return the posterior with an emulator's results in place of the calls'."""


class Structure(Protocol):
    """The ways to take a model apart."""

    @property
    def is_nested(self) -> bool:
        """Whether some vector's prior depends on another variable."""

    @property
    def subjects(self) -> Subjects | None:
        """The calls to the user's code, if they are a population's."""

    def terms(self, x: Array) -> Array:
        """Return the elementwise terms of the log density, with shape (row, term)."""

    @property
    def is_data(self) -> Array:
        """Which of those terms are not a prior's."""

    def splits(self) -> Sequence[Split]:
        """Return the ways to see the model as φ and a latent θ."""

    def split_at(self, hyperparameters: Array) -> Split:
        """Return the split with φ at these coordinates."""
