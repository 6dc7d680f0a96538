"""Seeded random models, built from the operations that the back end treats specially."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import scipy.sparse
from pytensor.ifelse import ifelse

from pymc_rdim.backend.arrays import blockwise, operations
from pymc_rdim.backend.rearranging import sums

THRESHOLDS = (operations.SHORT, 4 * operations.SHORT, sums.WORTHWHILE, blockwise.LONG_ROW)
SIZES = [1, 2, 5, *(n + side for n in (*THRESHOLDS, 2 * sums.TILE) for side in (-1, 1))]
DTYPES = ["bool", "uint8", "int8", "int32", "int64", "float32", "float64"]
MAX_STEPS = 60


class Graphs:
    """Makes vectors of length n from a scalar a, a vector b and a matrix c."""

    def __init__(self, rng):
        self.rng, self.n, self.k = rng, int(rng.choice(SIZES)), int(rng.integers(2, 5))
        self.a, self.b = pm.Normal("a"), pm.Normal("b", shape=self.k)
        self.c = pm.Normal("c", shape=(self.k, self.k))
        self.used = []

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def call(self, prefix, *args):
        self.used.append(self.pick([name for name in dir(self) if name.startswith(prefix)]))
        return getattr(self, self.used[-1])(*args)

    def data(self, *shape):
        dtype = self.pick(DTYPES)
        values = self.rng.uniform(0 if dtype[0] in "bu" else -3, 3, shape or self.n)
        values = values > 1 if dtype == "bool" else values.astype(dtype)
        return self.pick([pt.constant, pytensor.shared])(values)

    def index(self, length, *shape):
        return self.rng.integers(-length, length, shape or self.n).astype(self.pick(DTYPES[3:5]))

    def covariance(self):
        return self.c @ self.c.T + np.eye(self.k)

    def vector(self, depth):
        return self.call("map_", self.vector(depth - 1)) if depth else self.call("leaf_")

    def leaf_design(self):
        return pt.dot(self.data(self.n, self.k), self.b)

    def leaf_design_on_the_right(self):
        return pt.dot(self.b, self.data(self.k, self.n))

    def leaf_sparse(self):
        matrix = scipy.sparse.csr_matrix(self.rng.integers(2, size=(self.n, self.k)).astype(float))
        matrix = self.pick([pytensor.shared, pytensor.sparse.as_sparse_variable])(matrix)
        return pytensor.sparse.structured_dot(matrix, self.c)[:, 0]

    def leaf_slope(self):
        return self.a * self.data() - self.data()

    def leaf_lookup(self):
        return self.b[self.index(self.k)]

    def leaf_cells(self):
        return self.c[self.index(self.k), self.index(self.k)]

    def leaf_rows(self):
        return (self.c[self.index(self.k)] * self.data(self.n, self.k)).sum(axis=1)

    def leaf_columns(self):
        return self.c[1:, self.index(self.k)].max(axis=0)

    def leaf_power(self):
        return self.a ** np.full(self.n, 2.0)

    def leaf_broadcast(self):
        return pt.broadcast_to(self.a, (self.n,))

    def leaf_solve(self):
        factor, linalg = pt.linalg.cholesky(self.covariance()), pt.linalg
        solutions = [
            lambda: linalg.solve(self.covariance(), self.b, assume_a=self.pick(["gen", "pos"])),
            lambda: linalg.solve_triangular(factor, self.b, lower=True),
            lambda: linalg.solve_triangular(factor.T, self.c, lower=False)[0],
            lambda: linalg.cho_solve((factor, True), self.b),
            lambda: linalg.inv(self.covariance()) @ self.b,
        ]
        return self.pick(solutions)()[self.index(self.k)]

    def leaf_determinant(self):
        sign, log = pt.linalg.slogdet(self.c)
        return self.pick([sign * log, pt.log(pt.linalg.det(self.covariance()))]) + self.data()

    def map_add(self, x):
        return self.pick([pt.add, pt.sub, pt.mul, pt.maximum])(x, self.call("leaf_"))

    def map_data(self, x):
        return self.pick([pt.add, pt.sub, pt.mul])(*[x, self.data()][:: self.pick([1, -1])])

    def map_scale(self, x):
        return self.pick([x * self.a, x / (1 + self.a**2), -x, x / 3])

    def map_smooth(self, x):
        return self.pick([pt.tanh, pt.sigmoid, pt.softplus, pt.erf, pt.sin])(x)

    def map_mask(self, x):
        return pt.switch(self.rng.random(self.n) < 0.5, x, self.pick([-x, self.a, 0]))

    def map_guarded_root(self, x):
        return pt.switch(x > 0.1, pt.sqrt(x), x)

    def map_scatter(self, x):
        zeros, index = pt.zeros(self.k), self.index(self.k)
        return pt.tanh(zeros[index].inc(x / self.n))[self.index(self.k)]

    def map_bincount(self, x):
        counts = pt.bincount(np.arange(self.n) % self.k, weights=x / self.n, minlength=self.k)
        return x + counts[0]

    def map_set(self, x):
        return self.pick([x[::2].set(self.a), x[-1].inc(self.a), x[np.array([0, 0])].inc(self.a)])

    def map_shift(self, x):
        return pt.concatenate([x[1:], self.b[:1]])[::-1]

    def map_cumulative(self, x):
        return pt.cumsum(x) / self.n

    def map_outer(self, x):
        return pt.logsumexp(x[:, None] * self.b, axis=1)

    def map_branch(self, x):
        x = pt.specify_shape(x, self.n)
        return ifelse(self.a > 0, pt.specify_shape(x * self.b[0], self.n), -x)

    def map_scan(self, x):
        def step(shock, older, old, weight):
            return pt.tanh(weight * old) - 0.2 * older + shock

        start = {"initial": self.b[:2], "taps": [-2, -1]}
        path = pytensor.scan(step, [x[:MAX_STEPS]], [start], [self.a], return_updates=False)
        return x + path[-1]

    def term_normal(self, x):
        sigma = self.pick([1.5, pt.exp(self.a), 1 + self.rng.random(self.n)])
        pm.Normal("y", x, sigma, observed=self.rng.normal(size=self.n))

    def term_bernoulli(self, x):
        pm.Bernoulli("y", logit_p=x, observed=self.rng.integers(2, size=self.n))

    def term_binomial(self, x):
        pm.Binomial("y", 4, logit_p=pt.tanh(x), observed=self.rng.integers(5, size=self.n))

    def term_poisson(self, x):
        exposure = self.rng.integers(3, size=self.n)
        pm.Poisson("y", exposure * pt.exp(pt.tanh(x)), observed=self.rng.poisson(exposure))

    def term_square(self, x):
        pm.Potential("y", -self.pick([x**2, pt.sqr(x / 2), abs(x), x * x * self.data()]))

    def term_matrix(self, x):
        pm.Potential("y", -((x[:, None] - self.b) ** 2))


def random_model(seed):
    """Return a model, and the names of the operations in it."""
    with pm.Model() as model:
        graphs = Graphs(np.random.default_rng(seed))
        graphs.call("term_", graphs.vector(int(graphs.rng.integers(3))))
    return model, [graphs.n, *graphs.used]
