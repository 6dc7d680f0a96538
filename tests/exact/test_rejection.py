import numpy as np
import pytest

from pymc_rdim.exact.kernels import rejection


@pytest.mark.parametrize(
    ("pi_x", "ch_x", "pi_y", "ch_y", "published"),
    [
        pytest.param(1, 2, 1, 3, 1, id="x in C, y in C"),
        pytest.param(1, 2, 9, 3, 1, id="x in C, y outside"),
        pytest.param(8, 2, 1, 3, 2 / 8, id="x outside, y in C"),
        pytest.param(8, 2, 9, 3, (9 * 2) / (8 * 3), id="both outside"),
        pytest.param(8, 2, 15, 3, 1, id="both outside, capped"),
    ],
)
@pytest.mark.parametrize("log_c", [0.0, -7.0])
def test_the_three_published_cases(pi_x, ch_x, pi_y, ch_y, published, log_c):
    logs = np.log(pi_x / ch_x) + log_c, np.log(pi_y / ch_y) + log_c, log_c
    assert np.exp(rejection.log_acceptance(*logs)) == pytest.approx(published)
    assert rejection.transition(*logs, np.log(published) - 1e-9)[0]
    assert not rejection.transition(*logs, np.log(published) + 1e-9)[0]


@pytest.mark.parametrize("seed", range(5))
def test_detailed_balance_on_a_finite_space(seed):
    rng = np.random.default_rng(seed)
    pi, h = rng.dirichlet(np.ones(7), 2)
    log_ratio, log_c = np.log(pi / h), rng.normal()
    proposal = h * np.minimum(1, np.exp(log_ratio - log_c))
    acceptance = np.exp(rejection.log_acceptance(log_ratio[:, None], log_ratio, log_c))
    flow = pi[:, None] * proposal * acceptance
    np.testing.assert_allclose(flow, flow.T)


@pytest.mark.parametrize("spread", [0.1, 1, 10])
def test_a_whole_chain_equals_its_single_transitions(spread):
    rng = np.random.default_rng(0)
    log_ratios, log_uniforms = rng.normal(1, spread, 3001), np.log(rng.random(3000))
    states = [0]
    for i, log_uniform in enumerate(log_uniforms, 1):
        accepted, _ = rejection.transition(log_ratios[states[-1]], log_ratios[i], 0.3, log_uniform)
        states.append(i if accepted else states[-1])
    np.testing.assert_array_equal(rejection.transitions(log_ratios, 0.3, log_uniforms), states)
