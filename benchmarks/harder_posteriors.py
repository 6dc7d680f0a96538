"""PyMC models for thirty of the harder posteriors from posteriordb.

The data, the statistical models and the reference answers are credited in `benchmarks.posteriors`.

Each builder takes the posteriordb data set as a plain dict and returns a model
with the likelihood, the priors and the centring of the Stan program. Where Stan
leaves a parameter with an improper flat prior it has a wide proper one here,
and the builder's docstring says so.
"""

from collections.abc import Callable

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import NDArray
from pymc.distributions.transforms import Ordered
from pytensor.tensor import TensorVariable

from benchmarks.posteriors import Array, Data, _array

IntArray = NDArray[np.int64]


def _ints(data: Data, key: str) -> IntArray:
    return np.asarray(data[key], dtype=np.int64)


def _index(data: Data, key: str) -> IntArray:
    """Turn one-based group labels into zero-based indices."""
    return _ints(data, key) - 1


def _person_covariates(data: Data) -> Array:
    """Centre each column after the intercept and divide it by two standard deviations.

    The Stan programs mean to divide a binary column by its range instead, but
    their test for a binary column never succeeds. This follows what they compute.
    """
    W = _array(data, "W")
    rest = W[:, 1:]
    return np.column_stack([W[:, 0], (rest - rest.mean(axis=0)) / (2 * rest.std(axis=0, ddof=1))])


def _hilbert_gp(data: Data, suffix: str) -> TensorVariable:
    """Add a squared-exponential GP on a given Laplacian basis to the current model."""
    basis, frequency = _array(data, f"Xgp_{suffix}"), _array(data, f"slambda_{suffix}")[:, 0]
    sd = pm.HalfStudentT(f"sdgp_{suffix}", nu=3, sigma=36)
    length = pm.InverseGamma(f"lscale_{suffix}", alpha=1.124909, beta=0.0177)
    z = pm.Normal(f"zgp_{suffix}", mu=0, sigma=1, shape=basis.shape[1])
    root_spectrum = (
        sd * pt.sqrt(np.sqrt(2 * np.pi) * length) * pt.exp(-0.25 * (length * frequency) ** 2)
    )
    return pm.math.dot(basis, root_spectrum * z)


def glmm_poisson(data: Data) -> pm.Model:
    """Yearly counts on a cubic trend, with centred year effects."""
    year = _array(data, "year")
    with pm.Model() as model:
        alpha = pm.Uniform("alpha", lower=-20, upper=20)
        beta1 = pm.Uniform("beta1", lower=-10, upper=10)
        beta2 = pm.Uniform("beta2", lower=-10, upper=10)
        beta3 = pm.Uniform("beta3", lower=-10, upper=10)
        sigma = pm.Uniform("sigma", lower=0, upper=5)
        eps = pm.Normal("eps", mu=0, sigma=sigma, shape=data["n"])
        log_rate = alpha + beta1 * year + beta2 * year**2 + beta3 * year**3 + eps
        pm.Poisson("C", mu=pt.exp(log_rate), observed=_ints(data, "C"))
    return model


def glmm1(data: Data) -> pm.Model:
    """Counts at 235 sites, with centred site effects."""
    with pm.Model() as model:
        mu_alpha = pm.Normal("mu_alpha", mu=0, sigma=10)
        sd_alpha = pm.Uniform("sd_alpha", lower=0, upper=5)
        alpha = pm.Normal("alpha", mu=mu_alpha, sigma=sd_alpha, shape=data["nsite"])
        pm.Poisson("obs", mu=pt.exp(alpha[_index(data, "obssite")]), observed=_ints(data, "obs"))
    return model


def mh(data: Data) -> pm.Model:
    """Capture-recapture on augmented data, with non-centred individual detection effects."""
    with pm.Model() as model:
        omega = pm.Uniform("omega", lower=0, upper=1)
        mean_p = pm.Uniform("mean_p", lower=0, upper=1)
        sigma = pm.Uniform("sigma", lower=0, upper=5)
        eps_raw = pm.Normal("eps_raw", mu=0, sigma=1, shape=data["M"])
        p = pm.math.invlogit(pm.math.logit(mean_p) + sigma * eps_raw)
        pm.ZeroInflatedBinomial("y", psi=omega, n=data["T"], p=p, observed=_ints(data, "y"))
    return model


def bones(data: Data) -> pm.Model:
    """Children's skeletal ages from graded indicators with known item parameters.

    Indicators with the same number of grades share a likelihood term. Missing
    grades, coded as -1, are left out.
    """
    grade, ncat = _ints(data, "grade"), _ints(data, "ncat")
    delta, gamma = _array(data, "delta"), _array(data, "gamma")
    with pm.Model() as model:
        theta = pm.Normal("theta", mu=0, sigma=36, shape=data["nChild"])
        for levels in np.unique(ncat):
            child, item = np.nonzero((grade != -1) & (ncat == levels))
            pm.OrderedLogistic(
                f"grade_of_{levels}",
                eta=delta[item] * theta[child],
                cutpoints=delta[item, None] * gamma[item, : levels - 1],
                compute_p=False,
                observed=grade[child, item] - 1,
            )
    return model


def multi_occupancy(data: Data) -> pm.Model:
    """Occupancy and detection of butterfly species, with centred correlated species effects.

    A Beta(2, 2) prior on (correlation + 1) / 2 is LKJ(2) in two dimensions.
    Whether a species that was never seen is in the region at all is summed out.
    """
    n, sites, visits = data["n"], data["J"], data["K"]
    with pm.Model() as model:
        alpha = pm.Cauchy("alpha", alpha=0, beta=2.5)
        beta = pm.Cauchy("beta", alpha=0, beta=2.5)
        omega = pm.Beta("Omega", alpha=2, beta=2)
        chol, _, _ = pm.LKJCholeskyCov(
            "chol_uv", n=2, eta=2, sd_dist=pm.HalfCauchy.dist(beta=2.5), store_in_trace=False
        )
        uv = pm.MvNormal("uv", mu=np.zeros(2), chol=chol, shape=(data["S"], 2))
        psi = pm.math.invlogit(alpha + uv[:, 0])
        theta = pm.math.invlogit(beta + uv[:, 1])
        pm.ZeroInflatedBinomial(
            "X", psi=psi[:n, None], n=visits, p=theta[:n, None], observed=_ints(data, "X")
        )
        pm.Potential("seen_species", n * pt.log(omega))
        missed = pm.logp(pm.ZeroInflatedBinomial.dist(psi=psi[n:], n=visits, p=theta[n:]), 0)
        pm.Potential(
            "unseen_species", pt.logaddexp(pt.log1p(-omega), pt.log(omega) + sites * missed)
        )
    return model


def election88_full(data: Data) -> pm.Model:
    """Logistic regression of vote intention, with five sets of centred group effects."""
    black, female = _array(data, "black"), _array(data, "female")
    X = np.column_stack(
        [np.ones(data["N"]), black, female, _array(data, "v_prev_full"), female * black]
    )
    factors = {"a": "age", "b": "edu", "c": "age_edu", "d": "state", "e": "region_full"}
    with pm.Model() as model:
        beta = pm.Normal("beta", mu=0, sigma=100, shape=5)
        logit_p = pm.math.dot(X, beta)
        for name, factor in factors.items():
            sigma = pm.Uniform(f"sigma_{name}", lower=0, upper=100)
            effect = pm.Normal(name, mu=0, sigma=sigma, shape=data[f"n_{factor}"])
            logit_p = logit_p + effect[_index(data, factor)]
        pm.Bernoulli("y", logit_p=logit_p, observed=_ints(data, "y"))
    return model


def latent_reg_2pl(data: Data) -> pm.Model:
    """Two-parameter item response model, with abilities regressed on covariates.

    The difficulties are normal and constrained to sum to zero.
    """
    item, person, W = _index(data, "ii"), _index(data, "jj"), _person_covariates(data)
    with pm.Model() as model:
        alpha = pm.LogNormal("alpha", mu=1, sigma=1, shape=data["I"])
        beta = pm.ZeroSumNormal("beta", sigma=3, shape=data["I"])
        lambda_adj = pm.StudentT("lambda_adj", nu=3, mu=0, sigma=1, shape=data["K"])
        theta = pm.Normal("theta", mu=pm.math.dot(W, lambda_adj), sigma=1, shape=data["J"])
        logit_p = alpha[item] * theta[person] - beta[item]
        pm.Bernoulli("y", logit_p=logit_p, observed=_ints(data, "y"))
    return model


def irt_2pl(data: Data) -> pm.Model:
    """Two-parameter item response model, with centred hierarchical priors throughout."""
    with pm.Model() as model:
        sigma_theta = pm.HalfCauchy("sigma_theta", beta=2)
        theta = pm.Normal("theta", mu=0, sigma=sigma_theta, shape=data["J"])
        sigma_a = pm.HalfCauchy("sigma_a", beta=2)
        a = pm.LogNormal("a", mu=0, sigma=sigma_a, shape=data["I"])
        mu_b = pm.Normal("mu_b", mu=0, sigma=5)
        sigma_b = pm.HalfCauchy("sigma_b", beta=2)
        b = pm.Normal("b", mu=mu_b, sigma=sigma_b, shape=data["I"])
        pm.Bernoulli("y", logit_p=a[:, None] * (theta - b[:, None]), observed=_ints(data, "y"))
    return model


def lsat(data: Data) -> pm.Model:
    """Rasch model for 1000 students and five questions, with non-centred abilities."""
    students_per_pattern = np.diff(_ints(data, "culm"), prepend=0)
    answers = np.repeat(_ints(data, "response"), students_per_pattern, axis=0)
    with pm.Model() as model:
        alpha = pm.Normal("alpha", mu=0, sigma=100, shape=data["T"])
        theta = pm.Normal("theta", mu=0, sigma=1, shape=data["N"])
        beta = pm.HalfNormal("beta", sigma=100)
        pm.Bernoulli("r", logit_p=beta * theta[:, None] - alpha, observed=answers)
    return model


def accel_gp(data: Data) -> pm.Model:
    """Head acceleration in a crash, with approximate GPs for the mean and the log noise."""
    with pm.Model() as model:
        intercept = pm.StudentT("Intercept", nu=3, mu=-13, sigma=36)
        mean = intercept + _hilbert_gp(data, "1")
        intercept_sigma = pm.StudentT("Intercept_sigma", nu=3, mu=0, sigma=10)
        log_sigma = intercept_sigma + _hilbert_gp(data, "sigma_1")
        pm.Normal("Y", mu=mean, sigma=pt.exp(log_sigma), observed=_array(data, "Y"))
    return model


def normal_mixture_k(data: Data) -> pm.Model:
    """Mixture of K normals. Nothing identifies the labels, so every mode has K! copies."""
    with pm.Model() as model:
        theta = pm.Dirichlet("theta", a=np.ones(data["K"]))
        mu = pm.Normal("mu", mu=0, sigma=10, shape=data["K"])
        sigma = pm.Uniform("sigma", lower=0, upper=10, shape=data["K"])
        pm.NormalMixture("y", w=theta, mu=mu, sigma=sigma, observed=_array(data, "y"))
    return model


def logistic_regression_rhs(data: Data) -> pm.Model:
    """Logistic regression of 54 outcomes on 1536 predictors; non-centred regularised horseshoe."""
    with pm.Model() as model:
        beta0 = pm.Normal("beta0", mu=0, sigma=data["scale_icept"])
        z = pm.Normal("z", mu=0, sigma=1, shape=data["d"])
        tau = pm.HalfStudentT("tau", nu=data["nu_global"], sigma=2 * data["scale_global"])
        lam = pm.HalfStudentT("lambda", nu=data["nu_local"], sigma=1, shape=data["d"])
        caux = pm.InverseGamma("caux", alpha=data["slab_df"] / 2, beta=data["slab_df"] / 2)
        slab_variance = data["slab_scale"] ** 2 * caux
        lam_tilde = lam * pt.sqrt(slab_variance / (slab_variance + (tau * lam) ** 2))
        logit_p = beta0 + pm.math.dot(_array(data, "x"), z * lam_tilde * tau)
        pm.Bernoulli("y", logit_p=logit_p, observed=_ints(data, "y"))
    return model


def pilots(data: Data) -> pm.Model:
    """Crossed, centred effects of group and scenario, each set with a mean of its own."""
    with pm.Model() as model:
        mu_a = pm.Normal("mu_a", mu=0, sigma=1)
        mu_b = pm.Normal("mu_b", mu=0, sigma=1)
        sigma_a = pm.Uniform("sigma_a", lower=0, upper=100)
        sigma_b = pm.Uniform("sigma_b", lower=0, upper=100)
        sigma_y = pm.Uniform("sigma_y", lower=0, upper=100)
        a = pm.Normal("a", mu=10 * mu_a, sigma=sigma_a, shape=data["n_groups"])
        b = pm.Normal("b", mu=10 * mu_b, sigma=sigma_b, shape=data["n_scenarios"])
        mean = a[_index(data, "group_id")] + b[_index(data, "scenario_id")]
        pm.Normal("y", mu=mean, sigma=sigma_y, observed=_array(data, "y"))
    return model


def radon_noncentered(data: Data) -> pm.Model:
    """Log radon on floor, with non-centred county intercepts and slopes."""
    county = _index(data, "county_idx")
    with pm.Model() as model:
        mu_alpha = pm.Normal("mu_alpha", mu=0, sigma=10)
        mu_beta = pm.Normal("mu_beta", mu=0, sigma=10)
        sigma_alpha = pm.HalfNormal("sigma_alpha", sigma=1)
        sigma_beta = pm.HalfNormal("sigma_beta", sigma=1)
        sigma_y = pm.HalfNormal("sigma_y", sigma=1)
        alpha_raw = pm.Normal("alpha_raw", mu=0, sigma=1, shape=data["J"])
        beta_raw = pm.Normal("beta_raw", mu=0, sigma=1, shape=data["J"])
        alpha = mu_alpha + sigma_alpha * alpha_raw
        beta = mu_beta + sigma_beta * beta_raw
        mean = alpha[county] + beta[county] * _array(data, "floor_measure")
        pm.Normal("log_radon", mu=mean, sigma=sigma_y, observed=_array(data, "log_radon"))
    return model


def rats(data: Data) -> pm.Model:
    """Linear growth of 30 rats, with centred intercepts and slopes.

    The three standard deviations are flat in Stan and HalfNormal(100) here.
    """
    rat, age = _index(data, "rat"), _array(data, "x") - data["xbar"]
    with pm.Model() as model:
        mu_alpha = pm.Normal("mu_alpha", mu=0, sigma=100)
        mu_beta = pm.Normal("mu_beta", mu=0, sigma=100)
        sigma_alpha = pm.HalfNormal("sigma_alpha", sigma=100)
        sigma_beta = pm.HalfNormal("sigma_beta", sigma=100)
        sigma_y = pm.HalfNormal("sigma_y", sigma=100)
        alpha = pm.Normal("alpha", mu=mu_alpha, sigma=sigma_alpha, shape=data["N"])
        beta = pm.Normal("beta", mu=mu_beta, sigma=sigma_beta, shape=data["N"])
        pm.Normal("y", mu=alpha[rat] + beta[rat] * age, sigma=sigma_y, observed=_array(data, "y"))
    return model


def prophet(data: Data) -> pm.Model:
    """Daily downloads: a piecewise linear trend with Laplace slope changes, and seasonality."""
    if data["trend_indicator"] != 0:
        raise ValueError("Only the linear trend is implemented.")
    t, X = _array(data, "t"), _array(data, "X")
    since_change = np.maximum(t[:, None] - _array(data, "t_change"), 0)
    with pm.Model() as model:
        k = pm.Normal("k", mu=0, sigma=5)
        m = pm.Normal("m", mu=0, sigma=5)
        delta = pm.Laplace("delta", mu=0, b=data["tau"], shape=data["S"])
        sigma_obs = pm.HalfNormal("sigma_obs", sigma=0.5)
        beta = pm.Normal("beta", mu=0, sigma=_array(data, "sigmas"), shape=data["K"])
        trend = m + k * t + pm.math.dot(since_change, delta)
        multiplicative = pm.math.dot(X * _array(data, "s_m"), beta)
        additive = pm.math.dot(X * _array(data, "s_a"), beta)
        mean = trend * (1 + multiplicative) + additive
        pm.Normal("y", mu=mean, sigma=sigma_obs, observed=_array(data, "y"))
    return model


def seeds(data: Data) -> pm.Model:
    """Germination in a two-by-two factorial experiment, with centred plate effects."""
    x1, x2 = _array(data, "x1"), _array(data, "x2")
    with pm.Model() as model:
        alpha0 = pm.Normal("alpha0", mu=0, sigma=1000)
        alpha1 = pm.Normal("alpha1", mu=0, sigma=1000)
        alpha2 = pm.Normal("alpha2", mu=0, sigma=1000)
        alpha12 = pm.Normal("alpha12", mu=0, sigma=1000)
        tau = pm.Gamma("tau", alpha=1e-3, beta=1e-3)
        b = pm.Normal("b", mu=0, tau=tau, shape=data["I"])
        logit_p = alpha0 + alpha1 * x1 + alpha2 * x2 + alpha12 * (x1 * x2) + b
        pm.Binomial("n", n=_ints(data, "N"), logit_p=logit_p, observed=_ints(data, "n"))
    return model


def hierarchical_gp(data: Data) -> pm.Model:
    """State vote shares, with non-centred group effects and GPs over time.

    A Dirichlet splits the total variance into 17 parts: year, region, the states
    of each of ten regions, four GP components, and noise.
    """
    year, state, region = (_index(data, f"{key}_ind") for key in ("year", "state", "region"))
    n_years, n_states, n_regions = data["N_years"], data["N_states"], data["N_regions"]
    years = np.arange(1.0, n_years + 1)[:, None]

    def paths(
        level: str, count: int, var_long: TensorVariable, var_short: TensorVariable
    ) -> TensorVariable:
        long = pm.Weibull(f"length_GP_{level}_long", alpha=30, beta=8)
        short = pm.Weibull(f"length_GP_{level}_short", alpha=30, beta=3)
        z = pm.Normal(f"GP_{level}_std", mu=0, sigma=1, shape=(n_years, count))
        slow = var_long * pm.gp.cov.ExpQuad(1, ls=long)
        fast = var_short * pm.gp.cov.ExpQuad(1, ls=short)
        cov = (slow + fast)(years) + 1e-6 * np.eye(n_years)
        return pm.math.dot(pt.linalg.cholesky(cov), z)

    with pm.Model() as model:
        mu = pm.Normal("mu", mu=0.5, sigma=0.5)
        tot_var = pm.Gamma("tot_var", alpha=3, beta=3)
        prop_var = pm.Dirichlet("prop_var", a=np.full(17, 2.0))
        variance = 17 * prop_var * tot_var
        sd = pt.sqrt(variance)
        year_std = pm.Normal("year_std", mu=0, sigma=1, shape=data["N_years_obs"])
        region_std = pm.Normal("region_std", mu=0, sigma=1, shape=n_regions)
        state_std = pm.Normal("state_std", mu=0, sigma=1, shape=n_states)
        year_effect = sd[0] * year_std
        region_effect = sd[1] * region_std
        state_effect = sd[2:12][_index(data, "state_region_ind")] * state_std
        gp_region = paths("region", n_regions, variance[12], variance[14])
        gp_state = paths("state", n_states, variance[13], variance[15])
        mean = (
            mu
            + year_effect[year]
            + region_effect[region]
            + state_effect[state]
            + gp_region[year, region]
            + gp_state[year, state]
        )
        pm.Normal("y", mu=mean, sigma=sd[16], observed=_array(data, "y"))
    return model


def bym2_offset_only(data: Data) -> pm.Model:
    """Traffic accidents in 1921 tracts, with non-centred spatial and unstructured effects."""
    n, node1, node2 = data["N"], _index(data, "node1"), _index(data, "node2")
    adjacency = np.zeros((n, n), dtype=np.int64)
    adjacency[node1, node2] = adjacency[node2, node1] = 1
    with pm.Model() as model:
        beta0 = pm.Normal("beta0", mu=0, sigma=1)
        sigma = pm.HalfNormal("sigma", sigma=1)
        rho = pm.Beta("rho", alpha=0.5, beta=0.5)
        theta = pm.Normal("theta", mu=0, sigma=1, shape=n)
        phi = pm.ICAR("phi", W=adjacency, zero_sum_stdev=0.001)
        convolved = pt.sqrt(1 - rho) * theta + pt.sqrt(rho / data["scaling_factor"]) * phi
        log_rate = np.log(_array(data, "E")) + beta0 + sigma * convolved
        pm.Poisson("y", mu=pt.exp(log_rate), observed=_ints(data, "y"))
    return model


def low_dim_gauss_mix_collapse(data: Data) -> pm.Model:
    """Mixture of two overlapping normals, with nothing to identify the labels."""
    with pm.Model() as model:
        mu = pm.Normal("mu", mu=0, sigma=2, shape=2)
        sigma = pm.HalfNormal("sigma", sigma=2, shape=2)
        theta = pm.Beta("theta", alpha=5, beta=5)
        weights = pt.stack([theta, 1 - theta])
        pm.NormalMixture("y", w=weights, mu=mu, sigma=sigma, observed=_array(data, "y"))
    return model


def _penalised_spline(data: Data, suffix: str) -> TensorVariable:
    """Add the penalised part of a spline, in non-centred form, to the current model."""
    basis = _array(data, f"Zs_{suffix}")
    sd = pm.HalfStudentT(f"sds_{suffix}", nu=3, sigma=36)
    z = pm.Normal(f"zs_{suffix}", mu=0, sigma=1, shape=basis.shape[1])
    return pm.math.dot(basis, sd * z)


def mth(data: Data) -> pm.Model:
    """Capture-recapture with occasion effects and non-centred individual effects.

    Whether an augmented individual belongs to the population is summed out.
    """
    y = _ints(data, "y")
    seen = y.any(axis=1)
    with pm.Model() as model:
        omega = pm.Uniform("omega", lower=0, upper=1)
        mean_p = pm.Uniform("mean_p", lower=0, upper=1, shape=data["T"])
        sigma = pm.Uniform("sigma", lower=0, upper=5)
        eps_raw = pm.Normal("eps_raw", mu=0, sigma=1, shape=data["M"])
        logit_p = pm.math.logit(mean_p) + sigma * eps_raw[:, None]
        present = pt.log(omega) + pm.logp(pm.Bernoulli.dist(logit_p=logit_p), y).sum(axis=1)
        pm.Potential("loglik", pt.where(seen, present, pt.logaddexp(present, pt.log1p(-omega))))
    return model


def dogs_nonhierarchical(data: Data) -> pm.Model:
    """Avoidance learning, with two non-centred correlated learning rates for each dog.

    As in the Stan program, ``z`` multiplies the Cholesky factor and not its
    transpose. The first trial is left out: every dog is shocked in it, which the
    model gives probability one.
    """
    y = _ints(data, "y")
    shocks, avoidances = np.cumsum(y, axis=1)[:, :-1], np.cumsum(1 - y, axis=1)[:, :-1]
    with pm.Model() as model:
        mu = pm.Logistic("mu_logit_ab", mu=0, s=1, shape=2)
        chol, _, _ = pm.LKJCholeskyCov(
            "chol_logit_ab", n=2, eta=2, sd_dist=pm.HalfNormal.dist(sigma=1), store_in_trace=False
        )
        z = pm.Normal("z", mu=0, sigma=1, shape=(data["n_dogs"], 2))
        ab = pm.math.invlogit(mu + pm.math.dot(z, chol))
        p = ab[:, 0, None] ** shocks * ab[:, 1, None] ** avoidances
        pm.Bernoulli("y", p=p, observed=y[:, 1:])
    return model


def dugongs(data: Data) -> pm.Model:
    """Length of dugongs as an asymptotic function of their age."""
    with pm.Model() as model:
        alpha = pm.Normal("alpha", mu=0, sigma=1000)
        beta = pm.Normal("beta", mu=0, sigma=1000)
        lam = pm.Uniform("lambda", lower=0.5, upper=1)
        tau = pm.Gamma("tau", alpha=1e-4, beta=1e-4)
        mean = alpha - beta * lam ** _array(data, "x")
        pm.Normal("Y", mu=mean, tau=tau, observed=_array(data, "Y"))
    return model


def losscurve_sislob(data: Data) -> pm.Model:
    """Insurance losses along a growth curve, with a centred loss ratio for each cohort."""
    cohort = _index(data, "cohort_id")
    premium = _array(data, "premium")[cohort]
    t = _array(data, "t_value")[_index(data, "t_idx")]
    with pm.Model() as model:
        omega = pm.LogNormal("omega", mu=0, sigma=0.5)
        theta = pm.LogNormal("theta", mu=0, sigma=0.5)
        mu_lr = pm.Normal("mu_LR", mu=0, sigma=0.5)
        sd_lr = pm.LogNormal("sd_LR", mu=0, sigma=0.5)
        ratio = pm.LogNormal("LR", mu=mu_lr, sigma=sd_lr, shape=data["n_cohort"])
        loss_sd = pm.LogNormal("loss_sd", mu=0, sigma=0.7)
        power = (t / theta) ** omega
        weibull = data["growthmodel_id"] == 1
        growth = 1 - pt.exp(-power) if weibull else power / (1 + power)
        mean = ratio[cohort] * premium * growth
        pm.Normal("loss", mu=mean, sigma=loss_sd * premium, observed=_array(data, "loss"))
    return model


def accel_splines(data: Data) -> pm.Model:
    """Head acceleration in a crash, with penalised splines for the mean and the log noise.

    The linear coefficients are flat in Stan. Here ``bs`` is Normal(0, 1000) and
    ``bs_sigma`` is Normal(0, 100).
    """
    with pm.Model() as model:
        intercept = pm.StudentT("Intercept", nu=3, mu=-13, sigma=36)
        bs = pm.Normal("bs", mu=0, sigma=1000, shape=data["Ks"])
        mean = intercept + pm.math.dot(_array(data, "Xs"), bs) + _penalised_spline(data, "1_1")
        intercept_sigma = pm.StudentT("Intercept_sigma", nu=3, mu=0, sigma=10)
        bs_sigma = pm.Normal("bs_sigma", mu=0, sigma=100, shape=data["Ks_sigma"])
        log_sigma = (
            intercept_sigma
            + pm.math.dot(_array(data, "Xs_sigma"), bs_sigma)
            + _penalised_spline(data, "sigma_1_1")
        )
        pm.Normal("Y", mu=mean, sigma=pt.exp(log_sigma), observed=_array(data, "Y"))
    return model


def radon_centered(data: Data) -> pm.Model:
    """Log radon on floor, with centred county intercepts and slopes."""
    county = _index(data, "county_idx")
    with pm.Model() as model:
        mu_alpha = pm.Normal("mu_alpha", mu=0, sigma=10)
        mu_beta = pm.Normal("mu_beta", mu=0, sigma=10)
        sigma_alpha = pm.HalfNormal("sigma_alpha", sigma=1)
        sigma_beta = pm.HalfNormal("sigma_beta", sigma=1)
        sigma_y = pm.HalfNormal("sigma_y", sigma=1)
        alpha = pm.Normal("alpha", mu=mu_alpha, sigma=sigma_alpha, shape=data["J"])
        beta = pm.Normal("beta", mu=mu_beta, sigma=sigma_beta, shape=data["J"])
        mean = alpha[county] + beta[county] * _array(data, "floor_measure")
        pm.Normal("log_radon", mu=mean, sigma=sigma_y, observed=_array(data, "log_radon"))
    return model


def hier_2pl(data: Data) -> pm.Model:
    """Two-parameter item response model with centred, correlated item parameters.

    The columns of ``xi`` are the log discrimination and the difficulty.
    """
    item, person = _index(data, "ii"), _index(data, "jj")
    with pm.Model() as model:
        theta = pm.Normal("theta", mu=0, sigma=1, shape=data["J"])
        mu = pm.Normal("mu", mu=0, sigma=np.array([1.0, 5.0]), shape=2)
        chol, _, _ = pm.LKJCholeskyCov(
            "chol", n=2, eta=4, sd_dist=pm.Exponential.dist(lam=0.1), store_in_trace=False
        )
        xi = pm.MvNormal("xi", mu=mu, chol=chol, shape=(data["I"], 2))
        alpha, beta = pt.exp(xi[:, 0]), xi[:, 1]
        logit_p = alpha[item] * (theta[person] - beta[item])
        pm.Bernoulli("y", logit_p=logit_p, observed=_ints(data, "y"))
    return model


def latent_reg_grsm(data: Data) -> pm.Model:
    """Generalised rating scale model, with abilities regressed on covariates.

    The item difficulties and the step difficulties are normal, and each set is
    constrained to sum to zero.
    """
    item, person, W = _index(data, "ii"), _index(data, "jj"), _person_covariates(data)
    y = _ints(data, "y")
    steps = int(y.max())
    with pm.Model() as model:
        alpha = pm.LogNormal("alpha", mu=1, sigma=1, shape=data["I"])
        beta = pm.ZeroSumNormal("beta", sigma=3, shape=data["I"])
        kappa = pm.ZeroSumNormal("kappa", sigma=3, shape=steps)
        lambda_adj = pm.StudentT("lambda_adj", nu=3, mu=0, sigma=1, shape=data["K"])
        theta = pm.Normal("theta", mu=pm.math.dot(W, lambda_adj), sigma=1, shape=data["J"])
        location = alpha[item] * theta[person] - beta[item]
        step_totals = pt.concatenate([pt.zeros(1), pt.cumsum(kappa)])
        logit_p = location[:, None] * np.arange(steps + 1) - step_totals
        pm.Categorical("y", logit_p=logit_p, observed=y)
    return model


def surgical(data: Data) -> pm.Model:
    """Mortality after surgery in twelve hospitals, with centred hospital log odds."""
    with pm.Model() as model:
        mu = pm.Normal("mu", mu=0, sigma=1000)
        sigmasq = pm.InverseGamma("sigmasq", alpha=1e-3, beta=1e-3)
        b = pm.Normal("b", mu=mu, sigma=pt.sqrt(sigmasq), shape=data["N"])
        pm.Binomial("r", n=_ints(data, "n"), logit_p=b, observed=_ints(data, "r"))
    return model


def stochastic_level_seasonal(data: Data) -> pm.Model:
    """Log road casualties, with a centred random-walk level and a centred monthly pattern.

    The level is confined to three standard deviations around the mean of ``y``.
    The scales of the seasonal, level and observation noise are in increasing
    order. ``beta``, ``lambda`` and the first eleven seasonal terms are flat in
    Stan and Normal(0, 10) here.
    """
    n, y = data["n"], _array(data, "y")
    reach = 3 * y.std(ddof=1)
    with pm.Model() as model:
        sigma = pm.HalfStudentT(
            "sigma",
            nu=4,
            sigma=1,
            shape=3,
            default_transform=Ordered(positive=True),
            initval=np.array([0.5, 1.0, 1.5]),
        )
        beta = pm.Normal("beta", mu=0, sigma=10)
        lam = pm.Normal("lambda", mu=0, sigma=10)
        mu = pm.Uniform("mu", lower=y.mean() - reach, upper=y.mean() + reach, shape=n)
        pm.Potential("level_steps", pm.logp(pm.Normal.dist(mu=mu[:-1], sigma=sigma[1]), mu[1:]))
        seasonal = pm.AR(
            "seasonal",
            rho=-np.ones(11),
            sigma=sigma[0],
            init_dist=pm.Normal.dist(mu=0, sigma=10, shape=11),
            shape=n,
        )
        mean = mu + seasonal + beta * _array(data, "x") + lam * _array(data, "w")
        pm.Normal("y", mu=mean, sigma=sigma[2], observed=y)
    return model


POSTERIORS: dict[str, tuple[str, Callable[[Data], pm.Model]]] = {
    "GLMM_Poisson_data-GLMM_Poisson_model": ("GLMM_Poisson_data", glmm_poisson),
    "GLMM_data-GLMM1_model": ("GLMM_data", glmm1),
    "Mh_data-Mh_model": ("Mh_data", mh),
    "bones_data-bones_model": ("bones_data", bones),
    "butterfly-multi_occupancy": ("butterfly", multi_occupancy),
    "election88-election88_full": ("election88", election88_full),
    "fims_Aus_Jpn_irt-2pl_latent_reg_irt": ("fims_Aus_Jpn_irt", latent_reg_2pl),
    "irt_2pl-irt_2pl": ("irt_2pl", irt_2pl),
    "lsat_data-lsat_model": ("lsat_data", lsat),
    "mcycle_gp-accel_gp": ("mcycle_gp", accel_gp),
    "normal_5-normal_mixture_k": ("normal_5", normal_mixture_k),
    "ovarian-logistic_regression_rhs": ("ovarian", logistic_regression_rhs),
    "pilots-pilots": ("pilots", pilots),
    "radon_all-radon_variable_intercept_slope_noncentered": ("radon_all", radon_noncentered),
    "rats_data-rats_model": ("rats_data", rats),
    "rstan_downloads-prophet": ("rstan_downloads", prophet),
    "seeds_data-seeds_model": ("seeds_data", seeds),
    "state_wide_presidential_votes-hierarchical_gp": (
        "state_wide_presidential_votes",
        hierarchical_gp,
    ),
    "traffic_accident_nyc-bym2_offset_only": ("traffic_accident_nyc", bym2_offset_only),
    "low_dim_gauss_mix_collapse-low_dim_gauss_mix_collapse": (
        "low_dim_gauss_mix_collapse",
        low_dim_gauss_mix_collapse,
    ),
    "Mth_data-Mth_model": ("Mth_data", mth),
    "dogs-dogs_nonhierarchical": ("dogs", dogs_nonhierarchical),
    "dugongs_data-dugongs_model": ("dugongs_data", dugongs),
    "loss_curves-losscurve_sislob": ("loss_curves", losscurve_sislob),
    "mcycle_splines-accel_splines": ("mcycle_splines", accel_splines),
    "radon_mn-radon_variable_intercept_slope_centered": ("radon_mn", radon_centered),
    "sat-hier_2pl": ("sat", hier_2pl),
    "science_irt-grsm_latent_reg_irt": ("science_irt", latent_reg_grsm),
    "surgical_data-surgical_model": ("surgical_data", surgical),
    "uk_drivers-state_space_stochastic_level_stochastic_seasonal": (
        "uk_drivers",
        stochastic_level_seasonal,
    ),
}
