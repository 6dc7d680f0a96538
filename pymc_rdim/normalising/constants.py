"""The integral of each distribution's density as PyMC writes it, where that is known.

A distribution counts as normalised only if it is listed here, and each that is has a test.
"""

from enum import IntEnum
from math import lgamma

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable, equal_computations
from scipy import sparse
from scipy.sparse.csgraph import connected_components, laplacian
from scipy.sparse.linalg import splu

from pymc_rdim.model.priors import laws
from pymc_rdim.model.priors.laws import fixed_value, kind
from pymc_rdim.normalising.support_mass import log_reach


class Gap(IntEnum):
    """Why a density's integral has no known value, the gravest reason last."""

    HANDWRITTEN = 1
    RESTRICTED = 2  # Normalised, but over more values than the variable can take.
    UNKNOWN = 3
    VARYING = 4  # It depends on a free variable.
    IMPROPER = 5


def _names(text: str, suffix: str = "") -> frozenset[str]:
    # By name, because versions of PyMC define different ones, in different places.
    return frozenset(name + suffix for name in text.split())


NORMALISED = _names(
    """AsymmetricLaplace Bernoulli Beta BetaBinomial Binomial Categorical Cauchy DiracDelta
    Dirichlet DirichletMultinomial DiscreteUniform DiscreteWeibull ExGaussian Exponential GARCH11
    Gamma Geometric Gumbel HalfCauchy HalfNormal HalfStudentT HyperGeometric Interpolated InvGamma
    KroneckerNormal Kumaraswamy Laplace LogNormal Logistic MatrixNormal Moyal Multinomial MvNormal
    MvStudentT NegBinomial Normal Pareto Poisson PrecisionMvNormal Rice SkewNormal
    SkewStudentT StickBreakingWeights StudentT Triangular TruncatedNormal Uniform VonMises Wald
    WeibullBeta Wishart ZeroSumNormal""",
    "RV",
)
# These are normalised if their parts are: distributions of distributions, then the operations
# that are defined for every value and whose density PyMC derives.
COMPOSED = _names(
    """AutoRegressiveRV DiscreteMarkovChainRV EulerMaruyamaRV MixtureRV PartialObservedRV
    RandomWalkRV TruncatedRV _HurdleRV
    Abs Add ArcSinh Ceil Clip Erf Exp Expm1 Floor GE GT Identity LE LT Mul Neg Reciprocal
    RoundHalfToEven Sigmoid Sinh Softplus Sqr Sub Switch Tanh TrueDiv
    CheckAndRaise CheckParameterValue CumOp DimShuffle IfElse IncSubtensor Join MakeVector Max Scan
    SpecifyShape Subtensor TensorFromXTensor Transpose XTensorFromTensor"""
)
OF_POSITIVE = _names("Log Log1p Pow Sqrt")
# These lie on a surface, and are densities there only under their default transforms.
CONSTRAINED = _names(
    "Dirichlet LKJCorr _LKJCholeskyCov StickBreakingWeights Wishart ZeroSumNormal", "RV"
)


def log_constant(law: Variable) -> float | Gap:
    """Return the log integral of one draw's density over its support."""
    name = kind(law)
    if laws.has_own_logp(law):
        return Gap.HANDWRITTEN
    if name in NORMALISED:
        return 0.0
    if name in ("FlatRV", "HalfFlatRV"):
        return Gap.IMPROPER
    if name in _CLOSED_FORMS:
        return _CLOSED_FORMS[name](law)
    parts = laws.parts(law)
    is_sound = name in COMPOSED or laws.is_derived(law)
    is_sound |= name in OF_POSITIVE and all(map(_is_positive, parts))
    if not is_sound or _splits_an_integer(law) or _adds_mass_to_density(law):
        return worst([Gap.UNKNOWN, *map(log_constant, parts)])
    return worst([log_constant(part) for part in parts])


def worst(constants: list[float | Gap]) -> float | Gap:
    """Return zero if all of a law's parts are normalised, or else the gravest reason why not."""
    gaps = [c if isinstance(c, Gap) else Gap.UNKNOWN for c in constants if abs(c) > 1e-5]
    return max(gaps) if gaps else 0.0


def _is_positive(law: Variable) -> bool:
    law = laws.unwrapped(law)
    return getattr(laws.default_transform(law), "name", None) in ("log", "logodds")


def _splits_an_integer(law: Variable) -> bool:
    """Say whether a count has a lower bound that PyMC mistakes: it takes off F(lower − 1)."""
    if kind(law) != "TruncatedRV" or law.dtype.startswith("float"):
        return False
    lower = law.owner.inputs[-2]
    value = fixed_value(lower) if lower.dtype.startswith("float") else 0
    return value is None or bool(np.any(value != np.floor(value))) or law.dtype[0] != "i"


def _adds_mass_to_density(law: Variable) -> bool:
    """Say whether a mixture may add one component's point mass to another's density."""
    if kind(law) != "MixtureRV" or not law.dtype.startswith("float"):
        return False
    parts = laws.parts(law)
    if all(kind(part) == "CensoredRV" for part in parts):
        bounds = [part.owner.inputs[1:] for part in parts]
        return not all(equal_computations(bounds[0], other) for other in bounds[1:])
    return len(parts) > 1 and any(map(laws.has_point_mass, parts))


def _of_car(law: Variable) -> float | Gap:
    """PyMC leaves out 2π, and the degrees' share of the determinant of τ(D − αW)."""
    adjacency = law.owner.op.dist_params(law.owner)[1]
    if (weights := fixed_value(adjacency)) is None:
        return Gap.VARYING
    degrees = np.ravel(weights.sum(axis=-1)).astype(float)
    return float(np.log(2 * np.pi / degrees).sum() / 2)


def _of_icar(law: Variable) -> float | Gap:
    """Integrate the differences, and then the sum, which PyMC gives a normal density."""
    weights, sigma = map(fixed_value, law.owner.op.dist_params(law.owner)[:2])
    if weights is None or law.ndim > 1:
        return Gap.UNKNOWN
    graph = sparse.csr_array(weights).astype(float)
    if connected_components(graph, return_labels=False) > 1:
        return Gap.IMPROPER
    if sigma is None:
        return Gap.VARYING
    # By the matrix-tree theorem, the nonzero eigenvalues' product is n times any cofactor.
    n, minor = len(weights), sparse.csc_array(laplacian(graph))[1:, 1:]
    log_cofactor = np.log(np.abs(splu(minor).U.diagonal())).sum()
    return float(((n - 1) * np.log(2 * np.pi * sigma.item() ** 2) - log_cofactor) / 2 - np.log(n))


def _of_lkj(law: Variable) -> float | Gap:
    n, eta = map(fixed_value, law.owner.op.dist_params(law.owner)[:2])
    if n is None:
        return Gap.UNKNOWN
    if eta is not None:
        return _lkj_error(int(n.item()), float(eta.item()))
    return Gap.VARYING if worst([_lkj_error(int(n.item()), eta) for eta in (1.0, 2.5)]) else 0.0


def _lkj_error(n: int, eta: float) -> float:
    """Compare PyMC's density at the identity with that of Lewandowski and others (2009).

    They differ before PyMC 6.4. Its two LKJ distributions share the constant.
    """
    unit = pm.LKJCholeskyCov.dist(
        n=n, eta=np.float64(eta), sd_dist=pm.Exponential.dist(1.0), compute_corr=False
    )
    at_identity = fixed_value(pm.logp(unit, np.eye(n)[np.tril_indices(n)]))
    log_volume = sum(
        k / 2 * np.log(np.pi) + lgamma(eta + (n - 1 - k) / 2) - lgamma(eta + (n - 1) / 2)
        for k in range(1, n)
    )
    return float(at_identity + n + log_volume)


def _of_lkj_cholesky(law: Variable) -> float | Gap:
    scales = law.owner.inputs[-1]
    is_constrained = any(kind(part) in CONSTRAINED for part in laws.nested(scales))
    if gap := worst([log_constant(scales), Gap.UNKNOWN if is_constrained else 0.0]):
        return gap
    if isinstance(correlations := _of_lkj(law), Gap) or _is_positive(scales):
        return correlations
    n = fixed_value(law.owner.op.dist_params(law.owner)[0])
    positive = log_reach(scales, (int(np.squeeze(n)),), [pm.distributions.transforms.log])
    return Gap.RESTRICTED if positive is None else correlations + positive


_CLOSED_FORMS = {
    "CARRV": _of_car,
    "ICARRV": _of_icar,
    "LKJCorrRV": _of_lkj,
    "_LKJCholeskyCovRV": _of_lkj_cholesky,
}
