"""The exceptions that the package raises for faults in a model.

None derives from PyMC's ``SamplingError``, which its workers swallow.
"""


class ModelError(ValueError):
    """The model cannot be sampled as it stands; the message says why and what to change."""


class ImproperPosteriorError(ModelError):
    """The density has no finite integral."""


class LikelihoodError(RuntimeError):
    """Evaluating the model raised; the message gives the parameter values."""


class BudgetError(RuntimeError):
    """``max_evaluations`` or ``max_seconds`` ran out before there was anything to return."""


class OutOfEvaluations(BudgetError):
    """A target's budget is spent. Whoever set that budget explains it to the user."""
