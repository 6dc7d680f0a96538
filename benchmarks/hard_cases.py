"""Hard posteriors with known answers, each drawn at random by seed.

A case gives a model, independent draws of some quantities from its posterior (exact, or by
quadrature), and its log evidence. No answer uses pymc_rdim.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import permutations

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

DRAWS = 200_000


@dataclass
class Case:
    model: pm.Model
    exact: dict  # Variable name -> draws in rows.
    log_evidence: float
    mode_of: Callable | None = None  # Draws by name -> the mode that each is in.
    exact_size: float = DRAWS  # How many independent draws `exact` is worth.
    evidence_error: float = 0.0  # The standard error of `log_evidence`, where it has one.
    derived: dict = field(default_factory=dict)  # Name -> function of draws by name.


def worth(weights):
    return {
        "exact_size": 1 / (weights @ weights + 1 / DRAWS),
        "evidence_error": np.sqrt(weights @ weights),
    }


def rotation(rng, size):
    return stats.ortho_group.rvs(size, random_state=rng)


def placed(rng, log_density, draws, spread, rotate=True):
    """Shift, rotate and scale a normalised density, and make it the posterior of a wide prior."""
    size = draws.shape[1]
    scale = 10 ** rng.uniform(-1, 1)
    turn = rotation(rng, size) if rotate and size > 1 else np.eye(size)
    shift, level = scale * spread * rng.normal(size=size) / 2, rng.uniform(-50, 50)
    with pm.Model() as model:
        x = pm.Normal("x", 0, scale * spread, shape=size)
        prior = pm.logp(pm.Normal.dist(0, scale * spread), x).sum()
        own = log_density((x - shift) @ turn / scale) - size * np.log(scale)
        pm.Potential("shape", own - prior + level)
    standard = {"standard": lambda d: (d["x"] - shift) @ turn / scale}
    return Case(model, {"x": shift + scale * draws @ turn.T}, level, derived=standard)


def normal_logp(x, mean=0.0, sd=1.0):
    return -0.5 * ((x - mean) / sd) ** 2 - pt.log(sd) - 0.5 * np.log(2 * np.pi)


def gaussian_mixture(rng, means, widths, weights, prior_sd):
    """A normal prior under a mixture likelihood, scaled so that the posterior has these weights."""
    size = means.shape[1]
    overlap = stats.norm.logpdf(means, 0, np.hypot(widths, prior_sd)[:, None]).sum(axis=1)
    level = overlap.mean()
    with pm.Model() as model:
        x = pm.Normal("x", 0, prior_sd, shape=size)
        parts = normal_logp(x, means, widths[:, None]).sum(axis=1)
        pm.Potential("likelihood", pt.logsumexp(parts + np.log(weights) - overlap + level))
    shrink = prior_sd**2 / (prior_sd**2 + widths**2)
    label = rng.choice(len(means), DRAWS, p=weights)
    noise = (widths * np.sqrt(shrink))[label, None] * rng.normal(size=(DRAWS, size))

    def mode_of(draws):
        return np.argmin([((draws["x"] - mean) ** 2).sum(axis=1) for mean in means], axis=0)

    return Case(model, {"x": (means * shrink[:, None])[label] + noise}, level, mode_of)


def separated_modes(rng):
    count, size, unit = rng.integers(2, 9), rng.integers(2, 11), 10 ** rng.uniform(-1, 1)
    widths = 0.35 * 2 ** rng.permutation(np.linspace(0, 1, count))
    while True:
        means = rng.uniform(-8, 8, (count, size))
        gaps = np.linalg.norm(means[:, None] - means, axis=2) + 99 * np.eye(count)
        if gaps.min() > 5:
            break
    rest = 0.05 + (1 - 0.05 * count) * rng.dirichlet(np.ones(count - 1))
    return gaussian_mixture(
        rng, unit * means, unit * widths, rng.permutation([0.05, *rest]), 10 * unit
    )


def decoy(rng):
    size = rng.integers(3, 7)
    # The spike sits at the initial point, a million times as tall as the mode with the mass.
    means = np.array([np.zeros(size), 6 * rotation(rng, size)[0]])
    widths, weights = np.array([10 ** (-12 / size), 1.0]), np.array([1e-6, 1 - 1e-6])
    case = gaussian_mixture(rng, means, widths, weights, 10.0)
    case.mode_of = None
    return case


def label_switching(rng):
    centres = rng.normal(0, 1) + np.array([-1, 0, 1]) * rng.uniform(3.5, 5)
    y = np.repeat(centres, 15) + rng.normal(size=45)
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 10, shape=3)
        pm.NormalMixture("y", w=np.ones(3) / 3, mu=mu, sigma=1, observed=y)
    # Quadrature over one labelling.
    axis, step = np.linspace(-2.2, 2.2, 67, retstep=True)
    grid = centres + np.stack(np.meshgrid(axis, axis, axis), axis=-1).reshape(-1, 3)
    grid = grid[(np.diff(grid) > 0).all(axis=1)]
    log_p = stats.norm.logpdf(grid, 0, 10).sum(axis=1)
    for value in y:
        log_p += np.log(np.exp(-0.5 * (value - grid) ** 2).mean(axis=1) / np.sqrt(2 * np.pi))
    draws = rng.permuted(from_grid(rng, grid, log_p, step), axis=1)
    orders = list(permutations(range(3)))

    def mode_of(draws):
        return (np.argsort(draws["mu"])[:, None] == orders).all(axis=2).argmax(axis=1)

    return Case(model, {"mu": draws}, special.logsumexp(log_p) + np.log(6 * step**3), mode_of)


def from_grid(rng, grid, log_p, step, size=DRAWS):
    draws = grid[rng.choice(len(grid), size, p=special.softmax(log_p))]
    return draws + step * rng.uniform(-0.5, 0.5, draws.shape)


def funnel(rng):
    shift, scale = rng.normal(0, 3, 9), 10 ** rng.uniform(-1, 1)
    with pm.Model() as model:
        v = pm.Normal("v", 0, 3)
        pm.Normal("x", shift, scale * pt.exp(v / 2), shape=9)
    v = rng.normal(0, 3, DRAWS)
    x = shift + scale * np.exp(v / 2)[:, None] * rng.normal(size=(DRAWS, 9))
    return Case(model, {"v": v, "x": x}, 0.0)


def rotated_funnel(rng):
    draws = rng.normal(size=(DRAWS, 10))
    draws[:, 0] *= 3
    draws[:, 1:] *= np.exp(draws[:, :1] / 2)

    def log_density(z):
        return normal_logp(z[0], 0, 3.0) + normal_logp(z[1:], 0, pt.exp(z[0] / 2)).sum()

    return placed(rng, log_density, draws, 10)


def eight_schools(rng, centred):
    sigma = rng.uniform(9, 18, 8)
    y = rng.normal(8, np.hypot(sigma, 4))
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        if centred:
            theta = pm.Normal("theta", mu, tau, shape=8)
        else:
            theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", shape=8))
        pm.Normal("y", theta, sigma, observed=y)
    log_tau, step = np.linspace(-14, 8, 4001, retstep=True)

    def given(tau):
        variance = sigma**2 + tau[:, None] ** 2
        precision = 1 / 25 + (1 / variance).sum(axis=1)
        return variance, (y / variance).sum(axis=1) / precision, precision

    variance, mean, precision = given(np.exp(log_tau))
    log_p = stats.norm.logpdf(y, mean[:, None], np.sqrt(variance)).sum(axis=1)
    log_p += stats.norm.logpdf(mean, 0, 5) + 0.5 * np.log(2 * np.pi / precision)
    log_p += stats.halfcauchy.logpdf(np.exp(log_tau), 0, 5) + log_tau
    tau = np.exp(from_grid(rng, log_tau, log_p, step))
    variance, mean, precision = given(tau)
    mu = rng.normal(mean, precision**-0.5)
    share = tau[:, None] ** 2 / variance
    theta = rng.normal(share * y + (1 - share) * mu[:, None], np.sqrt(share) * sigma)
    return Case(
        model, {"mu": mu, "tau": tau, "theta": theta}, special.logsumexp(log_p) + np.log(step)
    )


def latent_gp(rng):
    size = 10
    t = np.sort(np.linspace(0, 10, size) + rng.normal(0, 0.2, size))
    squared = (t[:, None] - t) ** 2
    counts = rng.poisson(np.exp(1.5 + np.sin(t / rng.uniform(1, 2) + rng.uniform(0, 6))))
    with pm.Model() as model:
        length, amplitude = pm.LogNormal("length", 0.7, 0.5), pm.LogNormal("amplitude", 0, 0.5)
        kernel = amplitude**2 * pm.gp.cov.ExpQuad(1, length)
        f = pm.gp.Latent(cov_func=kernel).prior("f", t[:, None], jitter=1e-4)
        pm.Poisson("counts", pt.exp(1.5 + f), observed=counts)

    def laplace(logs):
        ls, amp = np.exp(logs).T[:, :, None, None]
        root = np.linalg.cholesky(amp**2 * np.exp(-squared / (2 * ls**2)) + 1e-4 * np.eye(size))
        rate = np.tile(counts + 0.5, (len(logs), 1))
        f = np.log(rate) - 1.5
        for _ in range(5):
            precision = np.eye(size) + root.mT @ (rate[:, :, None] * root)
            v = np.linalg.solve(precision, root.mT @ (rate * f + counts - rate)[:, :, None])
            f = (root @ v)[:, :, 0]
            rate = np.exp(1.5 + f)
        return root, v, np.linalg.cholesky(precision)

    def weigh(logs, copies):
        """Integrate the latent values out by importance sampling around Laplace's approximation."""
        root, mode, factor = laplace(logs)
        proposal = stats.multivariate_t(np.zeros(size), df=30)
        z = proposal.rvs((len(logs), copies), random_state=rng).reshape(len(logs), copies, size)
        v = mode + np.linalg.solve(factor.mT, z.mT)
        f = (root @ v).mT
        log_w = stats.norm.logpdf(v).sum(axis=1) - proposal.logpdf(z).reshape(z.shape[:2])
        log_w += stats.poisson.logpmf(counts, np.exp(1.5 + f)).sum(axis=2)
        log_w += stats.norm.logpdf(logs, [0.7, 0], 0.5).sum(axis=1)[:, None]
        return f, log_w - np.log(np.einsum("nii->ni", factor)).sum(axis=1)[:, None]

    # A grid over the two hyperparameters; its cells are far narrower than their posterior.
    axis, step = np.linspace(-2.6, 2.6, 105, retstep=True)
    grid = np.array([0.7, 0]) + np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    rough = special.logsumexp(weigh(grid, 4)[1], axis=1)
    grid = grid[rough > rough.max() - 13]
    f, log_w = weigh(grid, 300)
    weights = special.softmax(log_w.ravel())
    rows = rng.choice(len(weights), DRAWS, p=weights)
    logs = grid[rows // 300] + step * rng.uniform(-0.5, 0.5, (DRAWS, 2))
    exact = {
        "length": np.exp(logs[:, 0]),
        "amplitude": np.exp(logs[:, 1]),
        "f": f.reshape(-1, size)[rows],
    }
    log_evidence = special.logsumexp(log_w) + np.log(step**2 / 300)
    return Case(model, exact, log_evidence, **worth(weights))


def banana(rng):
    bend, width = rng.uniform(0.5, 2), rng.uniform(0.1, 0.5)
    draws = rng.normal(size=(DRAWS, 2))
    draws[:, 1] = bend * draws[:, 0] ** 2 + width * draws[:, 1]
    return placed(
        rng, lambda z: normal_logp(z[0]) + normal_logp(z[1], bend * z[0] ** 2, width), draws, 5
    )


def ring(rng):
    width = rng.uniform(0.02, 0.1)
    angle, radius = rng.uniform(0, 2 * np.pi, DRAWS), np.exp(rng.normal(0, width, DRAWS))

    def log_density(z):
        log_radius = 0.5 * pt.log((z**2).sum() + 1e-300)
        return normal_logp(log_radius, 0, width) - 2 * log_radius - np.log(2 * np.pi)

    return placed(rng, log_density, (radius * [np.cos(angle), np.sin(angle)]).T, 2)


def product_ridge(rng):
    product, noise = rng.uniform(0.5, 3), rng.uniform(0.02, 0.1)
    with pm.Model() as model:
        a, b = pm.Normal("a", 0, 2), pm.Normal("b", 0, 2)
        pm.Normal("y", a * b, noise, observed=product)
    grid, step = np.linspace(-14, 14, 56_001, retstep=True)
    log_p = stats.norm.logpdf(grid, 0, 2) + stats.norm.logpdf(product, 0, np.hypot(2 * grid, noise))
    a = from_grid(rng, grid, log_p, step)
    precision = 1 / 4 + (a / noise) ** 2
    b = rng.normal(a * product / noise**2 / precision, precision**-0.5)
    log_evidence = special.logsumexp(log_p) + np.log(step)
    return Case(model, {"a": a, "b": b}, log_evidence, lambda d: (d["a"] > 0).astype(int))


def student_tails(rng):
    size, df = rng.integers(1, 7), rng.choice([1.0, 1.0, 2.0, 3.0])
    centre, scale = rng.normal(0, 10, size), 10 ** rng.uniform(-1, 1, size)
    root = rotation(rng, size) * scale if size > 1 and rng.random() < 0.5 else None
    with pm.Model() as model:
        if root is None:
            pm.StudentT("x", nu=df, mu=centre, sigma=scale)
            draws = scale * rng.standard_t(df, (DRAWS, size))
        else:
            pm.MvStudentT("x", nu=df, mu=centre, scale=root @ root.T)
            draws = (
                rng.normal(size=(DRAWS, size))
                @ root.T
                / np.sqrt(rng.chisquare(df, (DRAWS, 1)) / df)
            )
    return Case(model, {"x": centre + draws}, 0.0)


def skew(rng):
    shape = rng.uniform(0.2, 0.6, 4)
    draws = np.log(rng.gamma(shape, size=(DRAWS, 4)))
    return placed(rng, lambda z: (shape * z - pt.exp(z) - special.gammaln(shape)).sum(), draws, 8)


def scales(rng):
    scale = rng.permutation(np.logspace(-6, 6, 7))
    root = scale[:, None] * (rotation(rng, 7) * np.logspace(-1, 0, 7))
    y, noise, prior = 5 * scale * rng.normal(size=7), root @ root.T, np.diag((10 * scale) ** 2)
    with pm.Model() as model:
        x = pm.Normal("x", 0, 10 * scale)
        pm.MvNormal("y", x, chol=np.linalg.cholesky(noise), observed=y)
    unit = np.outer(scale, scale)
    total = (noise + prior) / unit
    gain = 100 * np.linalg.inv(total)
    draws = rng.multivariate_normal(gain @ (y / scale), gain @ (noise / unit), DRAWS)
    log_evidence = stats.multivariate_normal(cov=total).logpdf(y / scale) - np.log(scale).sum()
    return Case(model, {"x": scale * draws}, log_evidence)


def cut_normal(rng, edge, outside):
    """A standard normal in a few dimensions, with the first coordinate kept above an edge."""
    draws = rng.normal(size=(DRAWS, rng.integers(2, 6)))
    draws[:, 0] = stats.truncnorm(edge, np.inf).rvs(DRAWS, random_state=rng)
    log_mass = stats.norm.logsf(edge)
    return placed(
        rng, lambda z: pt.switch(z[0] > edge, normal_logp(z).sum() - log_mass, outside), draws, 5
    )


def wall(rng):
    return cut_normal(rng, rng.uniform(0, 2), -np.inf)


def nan_region(rng):
    return cut_normal(rng, rng.uniform(-1.5, -0.3), np.nan)


def plateau(rng):
    size, step = rng.integers(2, 5), rng.uniform(0.5, 2)
    # The log likelihood is rounded down to a multiple of the step, so each shell is uniform.
    radii = np.sqrt(2 * step * np.arange(200))
    volumes = np.diff(radii**size) * np.pi ** (size / 2) / special.gamma(size / 2 + 1)
    masses = volumes * np.exp(-step * np.arange(199))
    shell = rng.choice(199, DRAWS, p=masses / masses.sum())
    radius = rng.uniform(radii[shell] ** size, radii[shell + 1] ** size) ** (1 / size)
    draws = rng.normal(size=(DRAWS, size))
    draws *= (radius / np.linalg.norm(draws, axis=1))[:, None]
    return placed(
        rng, lambda z: -step * pt.floor((z**2).sum() / (2 * step)) - np.log(masses.sum()), draws, 10
    )


def ordered(rng):
    size = int(rng.integers(3, 6))
    y = np.sort(rng.normal(size=size))
    with pm.Model() as model:
        x = pm.Normal(
            "x",
            0,
            2,
            shape=size,
            transform=pm.distributions.transforms.ordered,
            initval=np.arange(size),
        )
        pm.Normal("y", x, 0.5, observed=y)
    share = 4 / 4.25
    draws = rng.normal(share * y, 0.5 * np.sqrt(share), (10 * DRAWS, size))
    kept = (np.diff(draws) > 0).all(axis=1)
    gaps = np.diff(np.eye(size), axis=0)
    chance = stats.multivariate_normal(cov=0.25 * share * gaps @ gaps.T, seed=rng).cdf(
        share * gaps @ y
    )
    log_evidence = (
        stats.norm.logpdf(y, 0, 4.25**0.5).sum() + np.log(chance) + special.gammaln(size + 1)
    )
    return Case(model, {"x": draws[kept]}, log_evidence, exact_size=kept.sum())


def simplex(rng):
    size = rng.integers(3, 8)
    prior = np.full(size, rng.uniform(0.4, 1.5))
    counts = rng.multinomial(20, rng.dirichlet(prior))
    with pm.Model() as model:
        pm.Multinomial("counts", 20, pm.Dirichlet("p", prior), observed=counts)
    log_evidence = stats.dirichlet_multinomial.logpmf(counts, prior, 20)
    return Case(model, {"p": rng.dirichlet(prior + counts, DRAWS)}, log_evidence)


def lkj(rng):
    eta, count = rng.uniform(1, 3), 8
    y = rng.normal(size=(count, 3)) * [1, 0.7, 0.7] + [0, 0.7, -0.7] * rng.normal(size=(count, 1))
    with pm.Model() as model:
        sds = pm.LogNormal.dist(0, 0.3, shape=3)
        chol, *_ = pm.LKJCholeskyCov("cov", n=3, eta=eta, sd_dist=sds)
        pm.MvNormal("y", np.zeros(3), chol=chol, observed=y)
        pm.Deterministic("entries", (chol @ chol.T)[np.tril_indices(3)])
    # Prior draws by the vine of partial correlations, weighted by the likelihood.
    size = 10 * DRAWS
    r01, r02, partial = (2 * rng.beta(a, a, size) - 1 for a in (eta + 0.5, eta + 0.5, eta))
    root = np.zeros((size, 3, 3))
    root[:, :, 0] = np.column_stack([np.ones(size), r01, r02])
    root[:, 1, 1] = np.sqrt(1 - r01**2)
    root[:, 2, 1:] = np.sqrt(1 - r02**2)[:, None] * np.column_stack(
        [partial, np.sqrt(1 - partial**2)]
    )
    root *= rng.lognormal(0, 0.3, (size, 3, 1))
    covariance = root @ root.mT
    log_w = -0.5 * (np.linalg.inv(covariance) * (y.T @ y)).sum(axis=(1, 2))
    log_w -= count * (np.log(np.einsum("nii->ni", root)).sum(axis=1) + 1.5 * np.log(2 * np.pi))
    weights = special.softmax(log_w)
    entries = covariance[rng.choice(size, DRAWS, p=weights)][:, *np.tril_indices(3)]
    log_evidence = special.logsumexp(log_w) - np.log(size)
    return Case(model, {"entries": entries}, log_evidence, **worth(weights))


def zero_sum(rng):
    size, spread = int(rng.integers(3, 10)), rng.uniform(0.5, 3)
    y = rng.normal(0, spread, size)
    with pm.Model() as model:
        pm.Normal("y", pm.ZeroSumNormal("x", spread, shape=size), 1, observed=y)
    share, centring = spread**2 / (1 + spread**2), np.eye(size) - 1 / size
    draws = rng.normal(share * y, np.sqrt(share), (DRAWS, size)) @ centring
    return Case(
        model,
        {"x": draws},
        stats.multivariate_normal(cov=spread**2 * centring + np.eye(size)).logpdf(y),
    )


def circular(rng):
    # One of the angles has its mode at the cut.
    seen, pull = np.r_[np.pi - 0.01, rng.uniform(-np.pi, np.pi, 2)], 10 ** rng.uniform(-0.3, 1.3, 3)
    with pm.Model() as model:
        pm.VonMises("y", pm.VonMises("angle", 0, 0.2, shape=3), pull, observed=seen)
    resultant = 0.2 + pull * np.exp(1j * seen)
    draws = rng.vonmises(np.angle(resultant), np.abs(resultant), (DRAWS, 3))
    log_evidence = np.log(
        special.i0(np.abs(resultant)) / (2 * np.pi * special.i0(0.2) * special.i0(pull))
    ).sum()
    return Case(model, {"angle": draws}, log_evidence)


def sinusoid(rng):
    """A weak signal at uneven times, whose frequency has hundreds of local maxima."""
    time, frequency = np.sort(rng.uniform(0, 100, 60)), 10 ** rng.uniform(-1, 0.4)
    y = np.sin(2 * np.pi * (frequency * time + rng.random())) + 0.7 * rng.normal(size=60)
    with pm.Model() as model:
        angle = 2 * np.pi * pm.Uniform("frequency", 0.05, 3) * time
        weights = pm.Normal("weights", shape=2)
        pm.Normal("y", weights[0] * pt.cos(angle) + weights[1] * pt.sin(angle), 0.7, observed=y)
    # The weights are integrated out exactly.
    grid, step = np.linspace(0.05, 3, 60_001, retstep=True)
    angle = 2 * np.pi * np.outer(grid, time)
    design = np.stack([np.cos(angle), np.sin(angle)], axis=1) / 0.7
    precision, pull = design @ design.swapaxes(1, 2) + np.eye(2), design @ y / 0.7
    fit = (pull * np.linalg.solve(precision, pull[..., None])[..., 0]).sum(axis=1)
    log_p = stats.norm.logpdf(y, 0, 0.7).sum() + (fit - np.linalg.slogdet(precision)[1]) / 2
    draws = from_grid(rng, grid, log_p, step)
    return Case(model, {"frequency": draws}, special.logsumexp(log_p) - np.log(len(grid)))


def pulses(rng):
    """A train of short pulses, whose harmonics are decoys, with a phase near its interval's end."""
    time, period, phase = np.sort(rng.uniform(0, 40, 150)), rng.uniform(1.5, 6), rng.normal(0, 0.01)

    def pulse(period, phase, math=np):
        return 3 * math.exp(8 * (math.cos(2 * np.pi * ((time - 20) / period - phase)) - 1))

    y = pulse(period, phase) + rng.normal(size=len(time))
    with pm.Model() as model:
        mean = pulse(pm.Uniform("period", 1, 12), pm.Uniform("phase", 0, 1), pt)
        pm.Normal("y", mean, 1, observed=y)
    # Quadrature around the true period; the others lie tens of nats below.
    periods, step = np.linspace(
        period - period**2 / 150, period + period**2 / 150, 201, retstep=True
    )
    phases = np.arange(-100, 101) / 2000
    fits = [-0.5 * ((y - pulse(p, phases[:, None])) ** 2).sum(axis=1) for p in periods]
    log_p = special.logsumexp(fits, axis=1) + np.log(step / 11 / 2000) - 75 * np.log(2 * np.pi)
    return Case(model, {"period": from_grid(rng, periods, log_p, step)}, special.logsumexp(log_p))


CASES = {
    builder.__name__: builder
    for builder in (
        *(separated_modes, label_switching, decoy, funnel, rotated_funnel, latent_gp, banana, ring),
        *(product_ridge, student_tails, skew, scales, wall, nan_region, plateau, ordered, simplex),
        *(lkj, zero_sum, circular, sinusoid, pulses),
    )
} | {
    "centred_schools": lambda rng: eight_schools(rng, centred=True),
    "noncentred_schools": lambda rng: eight_schools(rng, centred=False),
}
