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
def test_the_three_published_cases(pi_x, ch_x, pi_y, ch_y, published):
    current, proposed = np.log(pi_x / ch_x), np.log(pi_y / ch_y)
    assert np.exp(rejection.log_acceptance(current, proposed)) == pytest.approx(published)
    assert rejection.transition(current, proposed, np.log(published) - 1e-9)[0]
    assert not rejection.transition(current, proposed, np.log(published) + 1e-9)[0]


@pytest.mark.parametrize("seed", range(5))
def test_detailed_balance_on_a_finite_space(seed):
    rng = np.random.default_rng(seed)
    pi, h = rng.dirichlet(np.ones(7), 2)
    log_weight = np.log(pi / h) - rng.normal()
    proposal = h * np.minimum(1, np.exp(log_weight))
    flow = (
        pi[:, None] * proposal * np.exp(rejection.log_acceptance(log_weight[:, None], log_weight))
    )
    np.testing.assert_allclose(flow, flow.T)


@pytest.mark.parametrize("spread", [0.1, 1, 10])
def test_a_whole_chain_equals_its_single_transitions(spread):
    rng = np.random.default_rng(0)
    log_weights, log_uniforms = rng.normal(1, spread, 3001), np.log(rng.random(3000))
    states = [0]
    for i, log_uniform in enumerate(log_uniforms, 1):
        accepted, _ = rejection.transition(log_weights[states[-1]], log_weights[i], log_uniform)
        states.append(i if accepted else states[-1])
    np.testing.assert_array_equal(rejection.transitions(log_weights, log_uniforms), states)
