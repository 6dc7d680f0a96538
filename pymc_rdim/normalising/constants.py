"""The integral of each distribution's density as PyMC writes it, where that is known.

A distribution counts as normalised only if it is listed here, and each that is has a test.
Where PyMC's constant has been wrong, its logp is compared with the exact one when it is needed, so
that nothing here depends on PyMC's version.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from math import lgamma

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable
from scipy import sparse, stats
from scipy.sparse.csgraph import connected_components, laplacian
from scipy.sparse.linalg import splu

from pymc_rdim.model.priors import laws
from pymc_rdim.model.priors.kinds import FLAT
from pymc_rdim.model.priors.laws import fixed_value, kind, names
from pymc_rdim.normalising.derived import is_misderived
from pymc_rdim.normalising.support_mass import log_support_mass

ROUNDING_ERROR = 1e-5  # In nats; a constant below it is zero, even in single precision.


class Gap(IntEnum):
    """Why a density's integral has no known value, the gravest reason last."""

    HANDWRITTEN = 1  # By the user, or by another package.
    RESTRICTED = 2  # Normalised, but over more values than it, or its parameters, can take.
    UNKNOWN = 3
    VARYING = 4  # It depends on a free variable.
    IMPROPER = 5


NORMALISED = names(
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
COMPOSED = names(
    """AutoRegressiveRV DiscreteMarkovChainRV EulerMaruyamaRV MixtureRV PartialObservedRV
    RandomWalkRV TruncatedRV HurdleRV
    Abs Add ArcSinh Ceil Clip Erf Exp Expm1 Floor GE GT Identity LE LT Mul Neg Reciprocal
    RoundHalfToEven Sigmoid Sinh Softplus Sqr Sub Switch Tanh TrueDiv
    CheckAndRaise CheckParameterValue CumOp DimShuffle IfElse IncSubtensor Join MakeVector Max Scan
    SpecifyShape Subtensor TensorFromXTensor Transpose XTensorFromTensor"""
)
OF_POSITIVE = names("Log Log1p Pow Sqrt")
# These lie on a surface, and are densities there only under their default transforms.
CONSTRAINED = names(
    "Dirichlet LKJCorr LKJCholeskyCov StickBreakingWeights Wishart ZeroSumNormal", "RV"
)


def log_constant(law: Variable) -> float | Gap:
    """Return the log integral of one draw's density over its support."""
    name = kind(law)
    if laws.has_own_logp(law):
        return Gap.HANDWRITTEN
    if name in NORMALISED:
        return 0.0
    if name in FLAT:
        return Gap.IMPROPER
    if name in _CLOSED_FORMS:
        return _CLOSED_FORMS[name](law)
    parts = laws.parts(law)
    is_sound = name in COMPOSED or laws.is_derived(law)
    is_sound |= name in OF_POSITIVE and all(map(_is_positive, parts))
    if is_sound:
        own = Gap.UNKNOWN if is_misderived(law) else 0.0
    else:
        own = Gap.HANDWRITTEN if laws.is_third_party(law) else Gap.UNKNOWN
    return worst([own, *map(log_constant, parts)])


def worst(constants: list[float | Gap]) -> float | Gap:
    """Return zero if all of a law's parts are normalised, or else the gravest reason why not."""
    gaps = [c if isinstance(c, Gap) else Gap.UNKNOWN for c in constants if abs(c) > ROUNDING_ERROR]
    return max(gaps) if gaps else 0.0


def _is_positive(law: Variable) -> bool:
    law = laws.unwrapped(law)
    return getattr(laws.default_transform(law), "name", None) in ("log", "logodds")


def _at_parameter(error: Callable[[float], float], parameter: Variable) -> float | Gap:
    """Return the error of a logp at a positive parameter; if that is free, it must not matter."""
    if (value := fixed_value(parameter)) is not None:
        return error(float(value.item()))
    first, second = error(1.0), error(2.5)
    return first if abs(first - second) < ROUNDING_ERROR else Gap.VARYING


def _of_car(law: Variable) -> float | Gap:
    """PyMC may leave out 2π, and the degrees' share of the determinant of τ(D − αW).

    Both are sums over nodes, and linear in the log degree, so two small graphs tell the whole.
    """
    adjacency = law.owner.op.dist_params(law.owner)[1]
    if (weights := fixed_value(adjacency)) is None:
        return Gap.VARYING
    log_degrees = np.log(np.ravel(weights.sum(axis=-1)).astype(float))
    intercept = _car_error(degree=1.0)
    slope = _car_error(degree=np.e) - intercept
    return float((intercept + slope * log_degrees).sum())


def _car_error(degree: float) -> float:
    """Return the error of PyMC's logp for each node of a pair."""
    origin, weights, alpha, tau = np.zeros(2), degree * (1 - np.eye(2)), 0.5, 2.0
    written = fixed_value(pm.logp(pm.CAR.dist(origin, weights, alpha, [tau]), origin))
    covariance = np.linalg.inv(tau * (degree * np.eye(2) - alpha * weights))
    return float(written.sum() - stats.multivariate_normal.logpdf(origin, cov=covariance)) / 2


def _of_icar(law: Variable) -> float | Gap:
    """Compare PyMC's density at zero with the exact one: of the differences, and of the sum."""
    adjacency, sigma = law.owner.op.dist_params(law.owner)[:2]
    if (weights := fixed_value(adjacency)) is None or law.ndim > 1:
        return Gap.UNKNOWN
    graph = sparse.csr_array(weights).astype(float)
    if connected_components(graph, return_labels=False) > 1:
        return Gap.IMPROPER
    # By the matrix-tree theorem, the nonzero eigenvalues' product is n times any cofactor.
    n, minor = len(weights), sparse.csc_array(laplacian(graph))[1:, 1:]
    log_cofactor = np.log(np.abs(splu(minor).U.diagonal())).sum()

    def error(scale: float) -> float:
        # The sum then has standard deviation n, and the Jacobian of taking it is n too.
        field = pm.ICAR.dist(weights, np.float64(scale), zero_sum_stdev=np.float64(1))
        exact = (log_cofactor - n * np.log(2 * np.pi)) / 2 - (n - 1) * np.log(scale)
        return float(fixed_value(pm.logp(field, np.zeros(n))) - exact)

    return _at_parameter(error, sigma)


def _of_lkj(law: Variable) -> float | Gap:
    size, eta = law.owner.op.dist_params(law.owner)[:2]
    if (n := fixed_value(size)) is None:
        return Gap.UNKNOWN
    return _at_parameter(partial(_lkj_error, int(n.item())), eta)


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
    positive = log_support_mass(scales, (int(np.squeeze(n)),), [pm.distributions.transforms.log])
    return Gap.RESTRICTED if positive is None else correlations + positive


_CLOSED_FORMS = {
    "CARRV": _of_car,
    "ICARRV": _of_icar,
    "LKJCorrRV": _of_lkj,
    "LKJCholeskyCovRV": _of_lkj_cholesky,
}
