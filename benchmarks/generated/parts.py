"""Small problems whose answers come from a closed form, enumeration or quadrature.

Each function takes a generator, which sets its parameters and data, and returns a `Part`.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats
from scipy.special import expit, logsumexp, softmax

import pymc_rdim
from benchmarks.generated.quadrature import Quadrature, cells

log_normal = stats.norm.logpdf


@dataclass(frozen=True)
class Part:
    write: Callable  # Adds the part to the model in context, through a `Speller`.
    log_evidence: float
    draw: Callable  # From n to n exact draws by name. Ties read the first of the names.
    mode_of: Callable | None = None  # From draws to the number of the mode that each lies in.
    can_shift: bool = True  # Whether it has a `Speller.real` variable for a tie to move.
    log_prior_mass: float = 0.0  # Of the prior as PyMC has it; the evidence divides this out.


def on_grid(rng, write, grid, names, **options):
    """Return a part whose variables are the axes of a quadrature."""
    return Part(
        write, grid.log_mass, lambda n: dict(zip(names, grid.draw(rng, n), strict=True)), **options
    )


def normal_given(y, noise, loc, scale):
    """Return the law of x ~ N(loc, scale) given y ~ N(x, noise)."""
    gain = scale**2 / (scale**2 + noise**2)
    return stats.norm(loc + gain * (y - loc), noise * np.sqrt(gain))


def linear_model(design, y, noise):
    """Return the log evidence, and the posterior's mean and covariance, under a N(0, I) prior."""
    marginal = stats.multivariate_normal(cov=design @ design.T + noise**2 * np.eye(len(y)))
    covariance = np.linalg.inv(np.eye(design.shape[1]) + design.T @ design / noise**2)
    return marginal.logpdf(y), covariance @ design.T @ y / noise**2, covariance


def two_modes(rng):
    size, scale, share = rng.integers(1, 4), 4.0, rng.uniform(0.15, 0.85)
    direction = stats.uniform_direction(3).rvs(random_state=rng)[:size]
    direction /= np.linalg.norm(direction)
    centres = np.outer([-1, 1] * rng.uniform(2.5, 5, 2), direction)
    widths, log_shares = rng.uniform(0.2, 0.7, (2, 1)), np.log([share, 1 - share])
    log_masses = log_shares + log_normal(centres, 0, np.hypot(scale, widths)).sum(axis=1)

    def write(spell):
        x = spell.predictor(spell.real("x", 0, scale, size))
        terms = pm.logp(pm.Normal.dist(centres, widths), x).sum(axis=1)
        spell.potential(pt.logaddexp(*(log_shares[k] + terms[k] for k in range(2))))

    def draw(n):
        mode = rng.choice(2, n, p=softmax(log_masses))
        law = normal_given(centres[mode], widths[mode], 0, scale)
        return {"x": law.rvs((n, size), rng)}

    return Part(write, logsumexp(log_masses), draw, lambda d: d["x"] @ direction > 0)


def integer(rng):
    """A population's size, from counts that each see a share of it."""
    mean, seen = rng.uniform(30, 300), rng.uniform(0.1, 0.4)
    y = rng.binomial(rng.poisson(mean), seen, rng.integers(2, 6))

    def write(spell):
        spell.observe(pm.Binomial, y, spell.plain("size", pm.Poisson, mean), seen)

    def log_density(size):
        return stats.poisson.logpmf(size, mean) + sum(stats.binom.logpmf(k, size, seen) for k in y)

    return on_grid(rng, write, Quadrature(log_density, np.arange(1000)), ["size"], can_shift=False)


def angle(rng):
    """A direction whose posterior lies across the cut at ±π."""
    kappa, prior_mean = rng.uniform(1, 6), rng.uniform(-3, 3)
    y = rng.vonmises(np.pi + rng.normal(0, 0.2), kappa, rng.integers(2, 8))

    def write(spell):
        spell.observe(pm.VonMises, y, spell.plain("x", pm.VonMises, prior_mean, 0.5), kappa)

    def log_density(x):
        prior = stats.vonmises.logpdf(x, 0.5, prior_mean)
        return prior + sum(stats.vonmises.logpdf(each, kappa, x) for each in y)

    grid = Quadrature(log_density, cells(-np.pi, np.pi, 4000))
    return on_grid(rng, write, grid, ["x"], mode_of=lambda d: d["x"] > 0, can_shift=False)


def hierarchy(rng):
    noise = rng.uniform(0.5, 1.5, rng.integers(5, 16))
    y = rng.normal(rng.normal(), np.hypot(rng.uniform(0.2, 1.5), noise))

    def write(spell):
        mu, tau = spell.real("mu", 0, 2), spell.positive("tau", pm.HalfNormal, 1.5)
        spell.observe(pm.Normal, y, spell.real("theta", mu, tau, len(y)), noise)

    def log_density(mu, tau):
        groups = log_normal(y, mu[..., None], np.hypot(tau[..., None], noise)).sum(axis=-1)
        return log_normal(mu, 0, 2) + stats.halfnorm.logpdf(tau, 0, 1.5) + groups

    grid = Quadrature(log_density, cells(-8, 8, 400), cells(0, 8, 400))

    def draw(n):
        mu, tau = grid.draw(rng, n)
        theta = normal_given(y, noise, mu[:, None], tau[:, None]).rvs(random_state=rng)
        return {"mu": mu, "tau": tau, "theta": theta}

    return Part(write, grid.log_mass, draw)


def random_walk(rng):
    size, noise = rng.integers(15, 60), rng.uniform(0.3, 1)
    y = rng.normal(np.cumsum(rng.normal(0, rng.uniform(0.2, 0.7), size)), noise)
    # Along the eigenvectors of the walk's covariance, the coordinates are independent.
    times = np.arange(1, size + 1)
    variances, axes = np.linalg.eigh(np.minimum.outer(times, times))

    def scales(log_step):
        return np.exp(log_step)[:, None] * np.sqrt(variances)

    def write(spell):
        step = pt.exp(spell.real("log_step", -1, 0.5))
        spell.observe(pm.Normal, y, spell.walk("x", step, size), noise)

    def log_density(log_step):
        terms = log_normal(y @ axes, 0, np.hypot(scales(log_step), noise))
        return log_normal(log_step, -1, 0.5) + terms.sum(axis=1)

    grid = Quadrature(log_density, cells(-5, 3, 2000))

    def draw(n):
        (log_step,) = grid.draw(rng, n)
        rotated = normal_given(y @ axes, noise, 0, scales(log_step)).rvs(random_state=rng)
        return {"log_step": log_step, "x": rotated @ axes.T}

    return Part(write, grid.log_mass, draw)


def labels(rng):
    """A class for each observation; the classes' means share an unknown level."""
    classes, size = rng.integers(2, 4), rng.integers(6, 25)
    shares, means = rng.dirichlet(np.full(classes, 8)), rng.uniform(1.5, 3) * np.arange(classes)
    y = rng.normal(rng.choice(means, size, p=shares) + rng.normal(0, 0.5))

    def write(spell):
        level, z = (
            spell.real("level", 0, 1),
            spell.plain("z", pm.Categorical, shares, shape=(size,)),
        )
        spell.observe(pm.Normal, y, level + pt.as_tensor(means)[z], 1)

    def log_joint(level):
        return np.log(shares) + log_normal(y[:, None], level[:, None, None] + means)

    grid = Quadrature(
        lambda level: log_normal(level) + logsumexp(log_joint(level), axis=2).sum(axis=1),
        cells(-7, 7, 2000),
    )

    def draw(n):
        (level,) = grid.draw(rng, n)
        z = np.argmax(log_joint(level) + rng.gumbel(size=(n, size, classes)), axis=2)
        return {"level": level, "z": z}

    return Part(write, grid.log_mass, draw)


def black_box(rng):
    """A decay curve, whose log likelihood is a NumPy function."""
    times, noise = np.linspace(0, 3, rng.integers(5, 12)), rng.uniform(0.1, 0.3)
    y = rng.normal(rng.uniform(1, 3) * np.exp(-rng.uniform(0.5, 2) * times), noise)

    def log_likelihood(height, log_rate):
        curve = height[..., None] * np.exp(-np.exp(log_rate[..., None]) * times)
        return np.sum(-0.5 * ((y - curve) / noise) ** 2, axis=-1)

    def write(spell):
        inputs = spell.real("height", 2, 1), spell.real("log_rate", 0, 0.7)
        spell.potential(pymc_rdim.black_box(log_likelihood, *inputs, shape=()))

    def log_density(height, log_rate):
        prior = log_normal(height, 2, 1) + log_normal(log_rate, 0, 0.7)
        return prior + log_likelihood(height, log_rate)

    grid = Quadrature(log_density, cells(-2, 6, 600), cells(-4, 4, 600))
    return on_grid(rng, write, grid, ["height", "log_rate"])


def heavy_tails(rng):
    """Student's t with no data, so that nothing tames its tails."""
    nu, size, loc = rng.uniform(1.5, 4), rng.integers(1, 4), rng.normal()

    def student(name, mu, sigma, **options):
        return pm.StudentT(name, nu, mu=mu, sigma=sigma, **options)

    def write(spell):
        spell.real("x", loc, 1, size, family=student)

    return Part(write, 0.0, lambda n: {"x": loc + rng.standard_t(nu, (n, size))})


def wall(rng):
    """The density is greatest where a potential cuts it to zero."""
    edge, noise = rng.uniform(-1, -0.2), rng.uniform(0.3, 1)
    y = edge - rng.uniform(0, 1)

    def write(spell):
        x = spell.real("x", 0, 1)
        spell.potential(pt.switch(x > edge, 0, -np.inf))
        spell.observe(pm.Normal, y, x, noise)

    grid = Quadrature(lambda x: log_normal(x) + log_normal(y, x, noise), cells(edge, 6, 8000))
    return on_grid(rng, write, grid, ["x"])


def sign(rng):
    """Only the square is seen, and the prior favours one sign."""
    loc, y, noise = rng.uniform(-0.8, 0.8), rng.uniform(2, 9), rng.uniform(0.2, 0.8)

    def write(spell):
        spell.observe(pm.Normal, y, spell.real("x", loc, 2) ** 2, noise)

    grid = Quadrature(
        lambda x: log_normal(x, loc, 2) + log_normal(y, x**2, noise), cells(-5, 5, 10_000)
    )
    return on_grid(rng, write, grid, ["x"], mode_of=lambda d: d["x"] > 0)


def poisson_groups(rng):
    y = rng.poisson(np.exp(rng.normal(rng.uniform(0.5, 2), 0.5, rng.integers(6, 25))))
    nodes = cells(-6, 6, 400)

    def write(spell):
        mu, tau = spell.real("mu", 1, 1), pt.exp(spell.real("log_tau", -0.7, 0.4))
        spell.observe(pm.Poisson, y, pt.exp(spell.real("log_rate", mu, tau, len(y))))

    def log_density(mu, log_tau):
        weights = stats.norm.pdf(nodes, mu[..., None], np.exp(log_tau[..., None]))
        groups = weights @ stats.poisson.pmf(y, np.exp(nodes[:, None])) * (nodes[1] - nodes[0])
        return log_normal(mu, 1, 1) + log_normal(log_tau, -0.7, 0.4) + np.log(groups).sum(axis=-1)

    grid = Quadrature(log_density, cells(-2, 4, 200), cells(-3, 1.4, 80))

    def draw(n):
        mu, log_tau = grid.draw(rng, n)
        log_rate, highest = np.empty((n, len(y))), stats.poisson.logpmf(y, y)
        row, group = np.indices(log_rate.shape).reshape(2, -1)
        while len(row):  # Rejection from each group's prior.
            log_rate[row, group] = trial = rng.normal(mu[row], np.exp(log_tau[row]))
            shortfall = highest[group] - stats.poisson.logpmf(y[group], np.exp(trial))
            rejected = rng.exponential(size=len(row)) < shortfall
            row, group = row[rejected], group[rejected]
        return {"mu": mu, "log_tau": log_tau, "log_rate": log_rate}

    return Part(write, grid.log_mass, draw)


def banana(rng):
    bend, noise, y = rng.uniform(0.5, 2), rng.uniform(0.15, 0.5), rng.normal(-1, 0.5)

    def write(spell):
        along, across = spell.real("along", 0, 1), spell.real("across", 0, 4)
        spell.observe(pm.Normal, y, across - bend * along**2, noise)

    grid = Quadrature(
        lambda x: log_normal(x) + log_normal(y + bend * x**2, 0, np.hypot(4, noise)),
        cells(-7, 7, 4000),
    )

    def draw(n):
        (along,) = grid.draw(rng, n)
        across = normal_given(y + bend * along**2, noise, 0, 4).rvs(random_state=rng)
        return {"along": along, "across": across}

    return Part(write, grid.log_mass, draw)


def exchangeable_mixture(rng):
    gap = rng.uniform(2, 5)
    y = rng.normal(rng.normal(0, 0.5) + gap * rng.choice([-0.5, 0.5], rng.integers(15, 40)))

    def write(spell):
        def mixture(name, mu, observed):
            return pm.NormalMixture(name, np.array([0.5, 0.5]), mu, sigma=1, observed=observed)

        spell.observe(mixture, y, spell.real("means", 0, 3, 2))

    def log_density(a, b):
        terms = (np.logaddexp(log_normal(each, a), log_normal(each, b)) - np.log(2) for each in y)
        return log_normal(a, 0, 3) + log_normal(b, 0, 3) + sum(terms)

    grid = Quadrature(log_density, cells(-12, 12, 600), cells(-12, 12, 600))
    return Part(
        write,
        grid.log_mass,
        lambda n: {"means": np.column_stack(grid.draw(rng, n))},
        lambda d: d["means"][:, 0] < d["means"][:, 1],
    )


def logistic_coordinates(rng):
    """About 260 log odds, each a little skewed by its own binomial count."""
    size, trials, scale = rng.integers(240, 281), rng.integers(4, 20), rng.uniform(0.8, 1.5)
    y = rng.binomial(trials, expit(rng.normal(0, scale, size)))

    def write(spell):
        def binomial(name, p, observed):
            return pm.Binomial(name, trials, p, observed=observed)

        spell.observe(binomial, y, pt.sigmoid(spell.real("x", 0, scale, size)))

    def log_density(count, x):
        return log_normal(x, 0, scale) + stats.binom.logpmf(count, trials, expit(x))

    grids = {k: Quadrature(partial(log_density, k), cells(-10, 10, 1000)) for k in set(y)}
    return Part(
        write,
        sum(grids[k].log_mass for k in y),
        lambda n: {"x": np.column_stack([grids[k].draw(rng, n)[0] for k in y])},
    )


def hidden_markov_states(rng):
    size, stay, gap = rng.integers(7, 12), rng.uniform(0.7, 0.92), rng.uniform(1, 2.5)
    y = rng.normal(gap * (np.cumsum(rng.random(size) > stay) % 2))
    paths = np.array(list(itertools.product([0, 1], repeat=size)))
    # Over a fair coin for each state, these make the prior a Markov chain.
    log_stay, log_move = np.log(2 * stay), np.log(2 * (1 - stay))

    def write(spell):
        level, z = spell.real("level", 0, 0.7), spell.plain("z", pm.Bernoulli, 0.5, shape=(size,))
        spell.potential(pt.switch(pt.eq(z[1:], z[:-1]), log_stay, log_move).sum())
        spell.observe(pm.Normal, y, level + gap * z, 1)

    def log_density(level, path):
        z = paths[path]
        chain = np.where(np.diff(z) == 0, log_stay, log_move).sum(axis=-1) - size * np.log(2)
        seen = log_normal(y, level[..., None] + gap * z).sum(axis=-1)
        return log_normal(level, 0, 0.7) + chain + seen

    grid = Quadrature(log_density, cells(-4, 4, 200), np.arange(len(paths)))

    def draw(n):
        level, path = grid.draw(rng, n)
        return {"level": level, "z": paths[path]}

    return Part(write, grid.log_mass, draw)


def fixed_total(rng):
    """Counts with a known sum, so that no count can change alone."""
    size, total, noise = rng.integers(3, 5), rng.integers(8, 25), rng.uniform(1, 3)
    shares = rng.dirichlet(np.full(size, 6))
    y = rng.normal(rng.multinomial(total, shares), noise)
    heads = itertools.product(range(total + 1), repeat=size - 1)
    splits = np.array([(*head, total - sum(head)) for head in heads if sum(head) <= total])

    def write(spell):
        spell.observe(pm.Normal, y, spell.plain("counts", pm.Multinomial, total, shares), noise)

    prior = stats.multinomial.logpmf(splits, total, shares)
    log_masses = prior + log_normal(y, splits, noise).sum(axis=1)
    return Part(
        write,
        logsumexp(log_masses),
        lambda n: {"counts": rng.choice(splits, n, p=softmax(log_masses))},
        can_shift=False,
    )


def simplex(rng):
    alpha, total = rng.uniform(0.5, 3, rng.integers(3, 7)), rng.integers(5, 40)
    y = rng.multinomial(total, rng.dirichlet(alpha))

    def write(spell):
        def multinomial(name, p, observed):
            return pm.Multinomial(name, total, p, observed=observed)

        spell.observe(multinomial, y, spell.plain("shares", pm.Dirichlet, alpha))

    log_evidence = float(stats.dirichlet_multinomial.logpmf(y, alpha, total))
    return Part(
        write, log_evidence, lambda n: {"shares": rng.dirichlet(alpha + y, n)}, can_shift=False
    )


def ordered_pair(rng):
    """The data would put the two close together, or in the wrong order."""
    noise = rng.uniform(0.4, 1)
    y = rng.normal() + np.array([0, noise * rng.uniform(-1, 2)])
    free = normal_given(y, noise, 0, 2)
    in_order = stats.norm.cdf(np.diff(free.mean())[0] / np.linalg.norm(free.std()))

    def write(spell):
        ordered = {"transform": pm.distributions.transforms.ordered, "initval": [-1.0, 1.0]}
        spell.observe(pm.Normal, y, spell.plain("x", pm.Normal, 0, 2, shape=2, **ordered), noise)

    def draw(n):
        trials = free.rvs((int(2 * n / in_order) + 100, 2), rng)
        return {"x": trials[trials[:, 0] < trials[:, 1]][:n]}

    log_evidence = log_normal(y, 0, np.hypot(2, noise)).sum() + np.log(2 * in_order)
    return Part(write, log_evidence, draw, can_shift=False, log_prior_mass=-np.log(2))


def funnel(rng):
    size, spread = rng.integers(2, 10), rng.uniform(1, 3)

    def write(spell):
        spell.real("x", 0, pt.exp(spell.real("log_variance", 0, spread) / 2), size)

    def draw(n):
        log_variance = rng.normal(0, spread, n)
        x = rng.normal(0, np.exp(log_variance[:, None] / 2), (n, size))
        return {"log_variance": log_variance, "x": x}

    return Part(write, 0.0, draw)


def dependent_support(rng):
    """Values that are uniform up to an unknown bound."""
    noise = rng.uniform(0.2, 0.6)
    y = rng.normal(rng.uniform(0, 2, rng.integers(1, 5)), noise)

    def write(spell):
        bound = pt.exp(spell.real("log_bound", 0.5, 0.5))
        spell.observe(pm.Normal, y, spell.plain("x", pm.Uniform, 0, bound, shape=len(y)), noise)

    def log_density(log_bound):
        bound = np.exp(log_bound)[:, None]
        inside = stats.norm.cdf(bound, y, noise) - stats.norm.cdf(0, y, noise)
        return log_normal(log_bound, 0.5, 0.5) + np.log(inside / bound).sum(axis=1)

    grid = Quadrature(log_density, cells(-3, 4, 4000))

    def draw(n):
        (log_bound,) = grid.draw(rng, n)
        law = stats.truncnorm(-y / noise, (np.exp(log_bound)[:, None] - y) / noise, y, noise)
        return {"log_bound": log_bound, "x": law.rvs((n, len(y)), rng)}

    return Part(write, grid.log_mass, draw)


def nested_counts(rng):
    """One count is the upper limit of another."""
    mean, share, noise = rng.uniform(3, 15), rng.uniform(0.4, 0.8), rng.uniform(0.7, 2)
    y = rng.normal(rng.poisson(mean * share), noise)

    def write(spell):
        hatched = spell.plain("hatched", pm.Binomial, spell.plain("laid", pm.Poisson, mean), share)
        spell.observe(pm.Normal, y, hatched, noise)

    def log_density(laid, hatched):
        prior = stats.poisson.logpmf(laid, mean) + stats.binom.logpmf(hatched, laid, share)
        return prior + log_normal(y, hatched, noise)

    grid = Quadrature(log_density, np.arange(80), np.arange(80))
    return on_grid(rng, write, grid, ["laid", "hatched"], can_shift=False)


def change_point(rng):
    size = rng.integers(15, 60)
    times = np.arange(size)
    y = rng.normal(rng.uniform(0.7, 2) * (times >= rng.integers(3, size - 3)))

    def write(spell):
        start, jump = (
            spell.plain("start", pm.DiscreteUniform, 0, size - 1),
            spell.real("jump", 0, 2),
        )
        spell.observe(pm.Normal, y, pt.switch(start <= times, jump, 0), 1)

    def log_density(start, jump):
        seen = log_normal(y, jump[..., None] * (start[..., None] <= times)).sum(axis=-1)
        return log_normal(jump, 0, 2) - np.log(size) + seen

    grid = Quadrature(log_density, times, cells(-8, 8, 800))
    return on_grid(rng, write, grid, ["start", "jump"])


def collinear_regression(rng):
    size, noise = rng.integers(3, 30), rng.uniform(0.2, 1)
    design = rng.normal(size=(40, 1)) + rng.uniform(0.05, 0.5) * rng.normal(size=(40, size))
    y = rng.normal(design @ rng.normal(size=size), noise)
    log_evidence, mean, covariance = linear_model(design, y, noise)

    def write(spell):
        spell.observe(pm.Normal, y, pt.dot(design, spell.real("beta", 0, 1, size)), noise)

    return Part(
        write, log_evidence, lambda n: {"beta": rng.multivariate_normal(mean, covariance, n)}
    )


def variable_selection(rng):
    size, share, noise = rng.integers(2, 6), rng.uniform(0.3, 0.6), rng.uniform(0.7, 1.5)
    design = rng.normal(size=(15, 1)) + rng.normal(size=(15, size))
    y = rng.normal(design @ (rng.normal(size=size) * (rng.random(size) < share)), noise)
    subsets = np.array(list(itertools.product([0, 1], repeat=size)))
    fits = [linear_model(design * subset, y, noise) for subset in subsets]
    log_likelihoods, means, covariances = map(np.array, zip(*fits, strict=True))
    log_masses = log_likelihoods + stats.bernoulli.logpmf(subsets, share).sum(axis=1)

    def write(spell):
        beta, used = (
            spell.real("beta", 0, 1, size),
            spell.plain("used", pm.Bernoulli, share, shape=(size,)),
        )
        spell.observe(pm.Normal, y, pt.dot(design, beta * used), noise)

    def draw(n):
        k = rng.choice(len(subsets), n, p=softmax(log_masses))
        errors = np.linalg.cholesky(covariances)[k] @ rng.normal(size=(n, size, 1))
        return {"beta": means[k] + errors[..., 0], "used": subsets[k]}

    return Part(write, logsumexp(log_masses), draw, lambda d: d["used"] @ 2 ** np.arange(size))


def ring(rng):
    radius, noise, loc = rng.uniform(1.5, 3), rng.uniform(0.1, 0.3), rng.uniform(0.2, 1)

    def write(spell):
        spell.observe(pm.Normal, radius, pt.sqrt(pt.sum(spell.real("x", loc, 2, 2) ** 2)), noise)

    def log_density(a, b):
        prior = log_normal(a, loc, 2) + log_normal(b, loc, 2)
        return prior + log_normal(radius, np.hypot(a, b), noise)

    grid = Quadrature(log_density, cells(-5, 5, 700), cells(-5, 5, 700))
    return Part(
        write,
        grid.log_mass,
        lambda n: {"x": np.column_stack(grid.draw(rng, n))},
        lambda d: (d["x"] > 0) @ np.array([1, 2]),
    )


def aliases(rng):
    """Only a sine is seen, so there are two modes in every period."""
    frequency, y, noise = rng.uniform(1.5, 4), rng.uniform(-0.6, 0.6), rng.uniform(0.05, 0.2)

    def write(spell):
        spell.observe(pm.Normal, y, pt.sin(frequency * spell.real("x", 0, 1)), noise)

    grid = Quadrature(
        lambda x: log_normal(x) + log_normal(y, np.sin(frequency * x), noise), cells(-7, 7, 14_000)
    )
    return on_grid(rng, write, grid, ["x"], mode_of=lambda d: np.round(frequency * d["x"] / np.pi))


PARTS = {
    make.__name__: make
    for make in (
        two_modes,
        integer,
        angle,
        hierarchy,
        random_walk,
        labels,
        black_box,
        heavy_tails,
        wall,
        sign,
        poisson_groups,
        banana,
        exchangeable_mixture,
        logistic_coordinates,
        hidden_markov_states,
        fixed_total,
        simplex,
        ordered_pair,
        funnel,
        dependent_support,
        nested_counts,
        change_point,
        collinear_regression,
        variable_selection,
        ring,
        aliases,
    )
}
