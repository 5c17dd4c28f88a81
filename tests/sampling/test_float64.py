"""float64 rows keep their proportions, wherever they lie."""

import numpy as np
import pytest

import keysift as ks

ROW = np.array([0.0, 25.0, 5.0])


def test_rows_far_from_one(backend):
    probs = np.exp(np.stack([ROW - 200, ROW + 600, ROW - 740]))
    backend.assert_same(ks.sample(backend.array(probs), seed=0), [1, 1, 1])
    backend.assert_same(ks.sample_logits(backend.array([ROW - 1e9, ROW + 1e15]), seed=0), [1, 1])
    backend.assert_same(ks.sample_logits(backend.array([[1, 1 + 1e-12], [-2e300, -1e300]]), 1, seed=0), [1, 1])
    assert ks.sample(probs.tolist(), seed=0).tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("error")
def test_scaling_and_shifting_change_no_bit(backend, on_cpu, rng):
    rows = rng.integers(1, 1000, (5, 40)).astype(np.float32)
    rows[0, :3], rows[1, :2], rows[2] = (np.nan, -np.inf, -5), np.inf, -np.inf
    wide, filters = rows.astype(np.float64), {"top_k": 20, "top_p": 0.9}
    for scale in (2.0**-1074, 2.0**-1028, 2.0**-300, 1.0, 2.0**1010):
        backend.assert_same(
            ks.filter_probs(backend.array(wide * scale), **filters), on_cpu(ks.filter_probs, rows, **filters)
        )
    options = {"temperature": 300.0, "seed": 3, "logprobs": "filtered", **filters}
    for shift in (-(2.0**50), 0.0):
        results = ks.sample_logits(backend.array(wide + shift), **options)
        for result, expected in zip(results, on_cpu(ks.sample_logits, rows, **options), strict=True):
            backend.assert_same(result, expected)


def test_filtered_logits_are_not_shifted(backend):
    rows, inf = backend.array([ROW - 1e9, ROW, ROW - 1e9]), np.inf
    expected = np.array([[-inf, -1e9, -1e9], [-inf, 25, 5], [-inf, -1e9, -inf]], "f4") / np.array([[3], [3], [1]], "f4")
    backend.assert_same(ks.filter_logits(rows, 2, temperature=[3, 3, 0]), expected)
    backend.assert_same(ks.sample(backend.array(np.zeros((2, 0))), seed=0), [-1, -1])


def test_compiled_and_captured(torch_backend):
    torch = torch_backend.torch

    def draw(logits):
        return ks.sample(logits.exp(), seed=0), ks.sample_logits(logits - 1e9, seed=0), ks.filter_logits(logits, 1)

    logits, expected = torch_backend.array(ROW - 200), [1, 1, [-np.inf, -175, -np.inf]]
    assert [part.tolist() for part in torch.compile(draw, fullgraph=True, backend="aot_eager")(logits)] == expected
    if torch_backend.on_gpu:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = draw(logits)
        graph.replay()
        assert [part.tolist() for part in results] == expected


def test_jitted(jax_backend):
    draw = jax_backend.jax.jit(lambda x: (ks.sample(jax_backend.jax.numpy.exp(x), seed=0), ks.filter_logits(x, 1)))
    assert [part.tolist() for part in draw(jax_backend.array(ROW - 200))] == [1, [-np.inf, -175, -np.inf]]
