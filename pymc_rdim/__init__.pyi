from .comparison import compare, log_marginal_likelihood
from .errors import BudgetError, ImproperPosteriorError, LikelihoodError, ModelError
from .fit.envelope import Envelope
from .inspection import fit_envelope, plot_envelope
from .model.black_box import black_box
from .results.diagnostics import Diagnosis, diagnose
from .results.evidence import Evidence
from .results.plots import plot_weights
from .sampling import sample
from .steps.involutive import InvolutiveMH
from .steps.random_walk import InvolutiveRandomWalk
from .steps.rejection import RejectionIndependenceMH

__version__: str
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
