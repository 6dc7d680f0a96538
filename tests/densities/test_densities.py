"""One contract for every family: the density is normalised, and is the law of the draws."""

import numpy as np
import pymc as pm
import pytest

from pymc_rdim import Envelope, fit_envelope
from pymc_rdim.densities.mixture import Mixture
from pymc_rdim.densities.retired import Linear
from pymc_rdim.densities.screened.density import Screened, Surrogate
from pymc_rdim.densities.screened.fit import normalised
from pymc_rdim.densities.student.density import StudentT
from pymc_rdim.densities.student.fit import fit_student
from pymc_rdim.densities.triangular.fit import fit_oblique, fit_triangular
from pymc_rdim.exact.target.rough_prior import Independent
from pymc_rdim.reductions.symmetry.density import Symmetrised, Symmetry
from pymc_rdim.search.peaks.symmetries import Labels
from tests.support import SIGMAS, drive, posterior_of, scale_model, values


def three_coordinates(discrete):
    with pm.Model() as model:
        pm.Binomial("k", 3, 0.5, shape=2) if discrete else pm.Normal("k", shape=2)
        pm.Normal("x")
    return posterior_of(model)


def funnel(rng, count=3000):
    x = rng.normal(size=(count, 3))
    x[:, 1:] *= np.exp(x[:, :1])
    return x


def student(rng):
    return StudentT.from_frame(rng.normal(size=3), rng.normal(size=(3, 3)), 4)


def triangular(rng):
    return fit_triangular(three_coordinates(False), funnel(rng), np.ones(3000))


def oblique(rng):
    density = fit_oblique(
        three_coordinates(False),
        funnel(rng) @ np.linalg.qr(rng.normal(size=(3, 3)))[0],
        np.ones(3000),
    )
    assert density.blend is not None
    return density


def tabulated(rng):
    k = rng.binomial(3, rng.random((3000, 1)), (3000, 2))
    x = np.column_stack([k + rng.uniform(-0.5, 0.5, k.shape), rng.normal(k[:, 0], 1 + k[:, 1])])
    return fit_triangular(three_coordinates(True), x, np.ones(3000))


def screened(rng):
    base = student(rng)
    surrogate = Surrogate(
        base.widened(0.7, 9), base, rng.normal(size=(5, 3)), rng.normal(size=(5, 2))
    )
    return normalised(Screened(base, surrogate, -6.0, 1.0, 0.0), rng, 1_000_000)[0]


def relabelled(rng):
    labels, none = Labels(np.arange(3)[:, None], np.empty((0, 3))), np.empty(0, int)
    base = StudentT(np.array([-1.0, 0.5, 3.0]), np.diag([0.4, 0.8, 0.5]), 6)
    return Symmetrised(base, Symmetry(labels, np.array([0.3, 0.6]), none, np.eye(0), np.empty(0)))


def turned(rng):
    shear = np.array([[1.0, 0], [-1, 1]])
    base = StudentT(rng.normal(size=3), np.diag([0.4, 0.8, 0.5]), 6)
    return Symmetrised(base, Symmetry(None, np.empty(0), np.array([0, 2]), shear, rng.random(2)))


FAMILIES = {
    "relabelled": relabelled,
    "turned": turned,
    "screened": screened,
    "student": student,
    "independent": lambda rng: Independent(
        rng.normal(size=3), rng.uniform(1, 2, 3), np.array([True, False, False])
    ),
    "mixture": lambda rng: Mixture.of([(1, student(rng)), (3, student(rng))]),
    "linear": lambda rng: Linear(student(rng), rng.normal(size=3), rng.normal(size=(3, 3))),
    "triangular": triangular,
    "oblique": oblique,
    "tabulated": tabulated,
}


def mismatch_in_sigmas(density, rng, distortion=lambda x: x):
    """Compare two estimates that agree only if the draws follow the stated density."""
    x = density.sample(rng, 40_000)
    other = fit_student(x, np.ones(len(x)))
    worst = 0.0
    for region in (
        lambda x: 1,
        *(lambda x, i=i: x[:, i] > other.mean[i] + other.factor[i, i] for i in range(3)),
    ):
        # E_p[f·q/(p+q)] = E_q[f·p/(p+q)] for any f.
        sides = [
            region(points) / (1 + np.exp(own.log_density(points) - rival.log_density(points)))
            for points, own, rival in (
                (distortion(x), density, other),
                (other.sample(rng, len(x)), other, density),
            )
        ]
        worst = max(
            worst,
            abs(sides[0].mean() - sides[1].mean()) / np.sqrt(np.var(sides, axis=1).sum() / len(x)),
        )
    return worst


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("family", FAMILIES)
def test_draws_follow_the_density(family):
    rng = np.random.default_rng(0)
    density = FAMILIES[family](rng)
    assert mismatch_in_sigmas(density, rng) < SIGMAS
    assert mismatch_in_sigmas(density, rng, distortion=lambda x: 1.15 * x) > SIGMAS


def discrete_model():
    with pm.Model() as model:
        pm.Normal("mu", pm.Poisson("k", 3), 0.3)
    return model


def grouped_model():
    with pm.Model() as model:
        pm.Normal(
            "y", pm.Normal("mu", pm.Normal("level"), shape=30), observed=np.linspace(-2, 3, 30)
        )
    return model


@pytest.mark.parametrize("build", [scale_model, discrete_model, grouped_model])
def test_a_saved_envelope_gives_the_same_draws(build, tmp_path):
    model, path = build(), tmp_path / "fit"
    envelope = fit_envelope(model=model)
    envelope.save(path)
    assert [p.name for p in tmp_path.iterdir()] == ["fit"]
    loaded = Envelope.load(path)
    assert loaded.report == envelope.report
    np.testing.assert_array_equal(
        *(values(drive(model, 100, envelope=e), "mu") for e in (envelope, loaded))
    )


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:200] + b"\xff" * 8 + b[208:]]
)
def test_a_damaged_envelope_is_refused(damage, tmp_path):
    path = tmp_path / "fit.npz"
    fit_envelope(model=scale_model()).save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match="damaged"):
        Envelope.load(path)
