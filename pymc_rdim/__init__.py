"""Gradient-free step methods for PyMC, with near-independent draws and the marginal likelihood."""

from pymc_rdim.envelopes.envelope import Envelope
from pymc_rdim.errors import BudgetError, ImproperPosteriorError, LikelihoodError, ModelError
from pymc_rdim.inspection import fit_envelope, plot_envelope
from pymc_rdim.results.diagnostics import Diagnosis, diagnose
from pymc_rdim.results.evidence import Evidence, compare, log_marginal_likelihood
from pymc_rdim.results.plots import plot_weights
from pymc_rdim.sampling import sample
from pymc_rdim.steps.involutive import InvolutiveMH
from pymc_rdim.steps.random_walk import InvolutiveRandomWalk
from pymc_rdim.steps.rejection import RejectionIndependenceMH
from pymc_rdim.target.black_box import black_box

__version__ = "0.1.0"

__all__ = [
    "BudgetError",
    "Diagnosis",
    "Envelope",
    "Evidence",
    "ImproperPosteriorError",
    "InvolutiveMH",
    "InvolutiveRandomWalk",
    "LikelihoodError",
    "ModelError",
    "RejectionIndependenceMH",
    "black_box",
    "compare",
    "diagnose",
    "fit_envelope",
    "log_marginal_likelihood",
    "plot_envelope",
    "plot_weights",
    "sample",
]
