"""PyMC models for twelve posteriors from posteriordb.

The data, the statistical models and the reference answers are from posteriordb (Måns Magnusson,
Paul Bürkner and Aki Vehtari; BSD 3-Clause licence), and are read from a folder that the user names.

Each builder takes the posteriordb data set as a plain dict and returns a model
with the same posterior, and the same parameter names, as the Stan program.
A parameter that Stan leaves without a prior is ``Flat`` or ``HalfFlat`` here.
"""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy.typing import NDArray
from pymc.distributions.transforms import Ordered
from pytensor.tensor import TensorVariable

Data = dict[str, Any]
Array = NDArray[np.float64]


def _array(data: Data, key: str) -> Array:
    return np.asarray(data[key], dtype=np.float64)


def _design(*predictors: NDArray[Any]) -> Array:
    """Stack the predictors as columns, after a column of ones."""
    return np.column_stack([np.ones(len(predictors[0])), *predictors])


def _flat_regression(X: Array, y: Array, response: str) -> pm.Model:
    """Normal linear regression with improper flat priors on beta and sigma."""
    with pm.Model() as model:
        beta = pm.Flat("beta", shape=X.shape[1])
        sigma = pm.HalfFlat("sigma")
        pm.Normal(response, mu=pm.math.dot(X, beta), sigma=sigma, observed=y)
    return model


def _hmm_loglik(log_emission: TensorVariable, transition: TensorVariable) -> TensorVariable:
    """Sum out the hidden states, giving all first states the same weight.

    ``log_emission`` is (time, state); ``transition`` is (from state, to state).
    The recursion rescales at each step instead of working with logs, because
    under PyMC 5 the gradient of ``logsumexp`` inside ``scan`` underflows.
    """
    peak = log_emission.max(axis=1, keepdims=True)
    emission = pt.exp(log_emission - peak)

    def step(
        likelihood: TensorVariable, previous: TensorVariable, matrix: TensorVariable
    ) -> TensorVariable:
        return likelihood * (previous[:, None] * matrix).sum(axis=0) / previous.sum()

    forward = pytensor.scan(
        step,
        sequences=[emission[1:]],
        outputs_info=[emission[0]],
        non_sequences=[transition],
        return_updates=False,
    )
    return peak.sum() + pt.log(emission[0].sum()) + pt.log(forward.sum(axis=1)).sum()


def kidscore_momiq(data: Data) -> pm.Model:
    """Children's test scores on their mothers' IQ (uncentred)."""
    with pm.Model() as model:
        beta = pm.Flat("beta", shape=2)
        sigma = pm.HalfCauchy("sigma", beta=2.5)
        mean = beta[0] + beta[1] * _array(data, "mom_iq")
        pm.Normal("kid_score", mu=mean, sigma=sigma, observed=_array(data, "kid_score"))
    return model


def logearn_interaction(data: Data) -> pm.Model:
    """Log earnings on height, sex and their interaction."""
    height, male = _array(data, "height"), _array(data, "male")
    X = _design(height, male, height * male)
    return _flat_regression(X, np.log(_array(data, "earn")), "log_earn")


def logmesquite(data: Data) -> pm.Model:
    """Log yield of mesquite bushes on their log dimensions and their group."""
    sizes = ("diam1", "diam2", "canopy_height", "total_height", "density")
    X = _design(*(np.log(_array(data, key)) for key in sizes), _array(data, "group"))
    return _flat_regression(X, np.log(_array(data, "weight")), "log_weight")


def nes(data: Data) -> pm.Model:
    """Party identification on ideology and demographics; age is a factor."""
    age = _array(data, "age_discrete")
    X = _design(
        _array(data, "real_ideo"),
        _array(data, "race_adj"),
        *(age == level for level in (2, 3, 4)),
        _array(data, "educ1"),
        _array(data, "gender"),
        _array(data, "income"),
    )
    return _flat_regression(X, _array(data, "partyid7"), "partyid7")


def blr(data: Data) -> pm.Model:
    """Linear regression without an intercept, with wide normal priors."""
    with pm.Model() as model:
        beta = pm.Normal("beta", mu=0, sigma=10, shape=data["D"])
        sigma = pm.HalfNormal("sigma", sigma=10)
        mean = pm.math.dot(_array(data, "X"), beta)
        pm.Normal("y", mu=mean, sigma=sigma, observed=_array(data, "y"))
    return model


def ar_k(data: Data) -> pm.Model:
    """Autoregression of order K, conditional on the first K observations."""
    order, y = data["K"], _array(data, "y")
    lagged = np.column_stack([y[order - lag : -lag] for lag in range(1, order + 1)])
    with pm.Model() as model:
        alpha = pm.Normal("alpha", mu=0, sigma=10)
        beta = pm.Normal("beta", mu=0, sigma=10, shape=order)
        sigma = pm.HalfCauchy("sigma", beta=2.5)
        pm.Normal("y", mu=alpha + pm.math.dot(lagged, beta), sigma=sigma, observed=y[order:])
    return model


def garch11(data: Data) -> pm.Model:
    """GARCH(1, 1) with a flat prior on the stationary region."""
    y = _array(data, "y")
    first_variance = pt.constant(data["sigma1"] ** 2, dtype="float64")
    with pm.Model() as model:
        mu = pm.Flat("mu")
        alpha0 = pm.HalfFlat("alpha0")
        # The pair is uniform on the triangle alpha1 + beta1 < 1. The marginal of
        # alpha1 is then Beta(1, 2); Uniform(0, 1) would be a different posterior.
        alpha1 = pm.Beta("alpha1", alpha=1, beta=2)
        beta1 = pm.Uniform("beta1", lower=0, upper=1 - alpha1)
        later_variances = pytensor.scan(
            lambda shock, previous, persistence: shock + persistence * previous,
            sequences=[alpha0 + alpha1 * (y[:-1] - mu) ** 2],
            outputs_info=[first_variance],
            non_sequences=[beta1],
            return_updates=False,
        )
        variance = pt.concatenate([first_variance[None], later_variances])
        pm.Normal("y", mu=mu, sigma=pt.sqrt(variance), observed=y)
    return model


def eight_schools_noncentered(data: Data) -> pm.Model:
    """Hierarchical model of coaching effects, in non-centred form."""
    with pm.Model() as model:
        mu = pm.Normal("mu", mu=0, sigma=5)
        tau = pm.HalfCauchy("tau", beta=5)
        theta_trans = pm.Normal("theta_trans", mu=0, sigma=1, shape=data["J"])
        theta = pm.Deterministic("theta", mu + tau * theta_trans)
        pm.Normal("y", mu=theta, sigma=_array(data, "sigma"), observed=_array(data, "y"))
    return model


def low_dim_gauss_mix(data: Data) -> pm.Model:
    """Mixture of two normals, identified by ordering the means."""
    with pm.Model() as model:
        mu = pm.Normal(
            "mu", mu=0, sigma=2, shape=2, transform=Ordered(), initval=np.array([-1.0, 1.0])
        )
        sigma = pm.HalfNormal("sigma", sigma=2, shape=2)
        theta = pm.Beta("theta", alpha=5, beta=5)
        weights = pt.stack([theta, 1 - theta])
        pm.NormalMixture("y", w=weights, mu=mu, sigma=sigma, observed=_array(data, "y"))
    return model


def gp_regr(data: Data) -> pm.Model:
    """Gaussian-process regression with the latent function integrated out."""
    x, n = _array(data, "x")[:, None], data["N"]
    with pm.Model() as model:
        rho = pm.Gamma("rho", alpha=25, beta=4)
        alpha = pm.HalfNormal("alpha", sigma=2)
        sigma = pm.HalfNormal("sigma", sigma=1)
        kernel = alpha**2 * pm.gp.cov.ExpQuad(1, ls=rho)
        # Despite its name, sigma is the noise variance in this posterior.
        cov = kernel(x) + sigma * np.eye(n)
        pm.MvNormal("y", mu=np.zeros(n), cov=cov, observed=_array(data, "y"))
    return model


def diamonds(data: Data) -> pm.Model:
    """Log price of 5000 diamonds on 24 centred, partly collinear predictors."""
    X = _array(data, "X")[:, 1:]
    X = X - X.mean(axis=0)
    with pm.Model() as model:
        b = pm.Normal("b", mu=0, sigma=1, shape=X.shape[1])
        intercept = pm.StudentT("Intercept", nu=3, mu=8, sigma=10)
        sigma = pm.HalfStudentT("sigma", nu=3, sigma=10)
        pm.Normal("Y", mu=intercept + pm.math.dot(X, b), sigma=sigma, observed=_array(data, "Y"))
    return model


def hmm_example(data: Data) -> pm.Model:
    """Two-state hidden Markov model with unit-variance normal emissions."""
    with pm.Model() as model:
        theta1 = pm.Dirichlet("theta1", a=np.ones(2))
        theta2 = pm.Dirichlet("theta2", a=np.ones(2))
        mu = pm.Normal("mu", mu=np.array([3.0, 10.0]), sigma=1, transform=Ordered(positive=True))
        log_emission = pm.logp(pm.Normal.dist(mu=mu, sigma=1), _array(data, "y")[:, None])
        pm.Potential("loglik", _hmm_loglik(log_emission, pt.stack([theta1, theta2])))
    return model


POSTERIORS: dict[str, tuple[str, Callable[[Data], pm.Model]]] = {
    "kidiq-kidscore_momiq": ("kidiq", kidscore_momiq),
    "earnings-logearn_interaction": ("earnings", logearn_interaction),
    "mesquite-logmesquite": ("mesquite", logmesquite),
    "nes2000-nes": ("nes2000", nes),
    "sblrc-blr": ("sblrc", blr),
    "arK-arK": ("arK", ar_k),
    "garch-garch11": ("garch", garch11),
    "eight_schools-eight_schools_noncentered": ("eight_schools", eight_schools_noncentered),
    "low_dim_gauss_mix-low_dim_gauss_mix": ("low_dim_gauss_mix", low_dim_gauss_mix),
    "gp_pois_regr-gp_regr": ("gp_pois_regr", gp_regr),
    "diamonds-diamonds": ("diamonds", diamonds),
    "hmm_example-hmm_example": ("hmm_example", hmm_example),
}


def read_data(folder, name):
    with zipfile.ZipFile(Path(folder) / "data" / f"{name}.json.zip") as archive:
        return json.loads(archive.read(f"{name}.json"))


def build(folder, name, among=POSTERIORS):
    data_name, builder = among[name]
    return builder(read_data(folder, data_name))


def labelled_draws(idata, label):
    """Return the draws of an entry that a reference names, such as ``beta[0,1]``."""
    variable, _, index = label.rstrip("]").partition("[")
    return idata.posterior[variable].to_numpy()[(..., *map(int, filter(None, index.split(","))))]


def reference_errors(folder, name, idata):
    """Return the worst errors of the mean, the sd and the outer quantiles, in reference sds."""
    reference = json.loads((Path(folder) / "reference.json").read_text())[name]["parameters"]
    errors = []
    for label, known in reference.items():
        draws = labelled_draws(idata, label)
        quantiles = np.abs(np.quantile(draws, [0.05, 0.95]) - [known["q05"], known["q95"]]).max()
        errors.append(
            np.abs([draws.mean() - known["mean"], draws.std() - known["sd"], quantiles])
            / known["sd"]
        )
    return np.max(errors, axis=0)
