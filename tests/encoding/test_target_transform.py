import numpy as np
import pytest
from encoding_helpers import run_onnx
from numpy.testing import assert_allclose
from scipy.stats import skew

from dasknewton.encoding import LogTargetTransform
from dasknewton.encoding.onnx_graph import GraphBuilder

NORMAL = np.random.default_rng(0).normal(size=(2000, 1))
TARGETS = 100 * np.exp(0.6 * NORMAL) - 500


@pytest.mark.parametrize("y", [NORMAL, -TARGETS, np.ones((9, 1)), np.hstack([TARGETS, TARGETS])])
def test_only_a_single_right_skewed_target_is_transformed(y):
    assert LogTargetTransform.fit(y, y.min(), y.max()) is None


def test_transform_is_standardized_symmetric_and_invertible():
    transform = LogTargetTransform.fit(TARGETS, TARGETS.min(), TARGETS.max())
    outputs = transform.transform(TARGETS)
    assert_allclose([outputs.mean(), outputs.std()], [0, 1], atol=1e-9)
    assert abs(skew(outputs)) < 0.5
    assert_allclose(transform.inverse_transform(outputs), TARGETS)
    assert_allclose(transform.inverse_transform(np.array([-1e9, 1e9])), [TARGETS.min(), TARGETS.max()])


def test_corrected_inverse_is_unbiased_and_matches_onnx_runtime():
    transform = LogTargetTransform.fit(TARGETS, TARGETS.min(), TARGETS.max())
    outputs, weights = (0.3 * NORMAL).astype(np.float32), np.arange(2000.0)
    transform = transform.with_correction(outputs, TARGETS, weights)
    assert weights @ transform.inverse_transform(outputs) == pytest.approx(weights @ TARGETS)
    graph = GraphBuilder(["t"])
    graph.add_output("y", transform.build_onnx_nodes(graph, graph.add_input("t", np.float32, 1)), np.float64, 1)
    assert_allclose(run_onnx(graph.build_model(), {"t": 9 * outputs})[0], transform.inverse_transform(9 * outputs))
