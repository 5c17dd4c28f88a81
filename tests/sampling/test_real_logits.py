"""A language model's bfloat16 logits, and the filters of Transformers."""

import numpy as np
import pytest

import keysift as ks
from benchmarks.model_logits import batch_of_logits
from tests.backends import bfloat16
from tests.sampling.oracle import assert_filters_agree


@pytest.fixture(scope="module")
def real_logits():
    try:
        return batch_of_logits(24, 128_256).astype(bfloat16)
    except (ImportError, OSError) as error:
        pytest.skip(f"the model cannot be had: {error}")


@pytest.mark.parametrize(("top_k", "top_p"), [(50, 1.0), (50, 0.9), (1000, 0.95), (0, 0.95), (5000, 0.99)])
def test_a_models_logits(backend, on_cpu, real_logits, top_k, top_p):
    rows = real_logits[: 1 if backend.emulated else None]
    filters = {"top_k": top_k, "top_p": top_p, "temperature": 1.2}
    kept = assert_filters_agree(backend, rows, True, **filters)
    for step in range(4):
        tokens = on_cpu(ks.sample_logits, rows, seed=9, offset=step, **filters)
        backend.assert_same(ks.sample_logits(backend.array(rows), seed=9, offset=step, **filters), tokens)
        assert kept[np.arange(len(rows)), tokens].all()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(0.7, 50, 0.9, 0.0), (1.3, 2000, 0.8, 0.01), (1.0, 3000, 0.95, 0.0), (0.6, 3000, 1.0, 0.1), (2.0, 3000, 1.0, 0.0)],
)
def test_filter_logits_agrees_with_transformers(backend, rng, temperature, top_k, top_p, min_p):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    rows = (3 * rng.normal(size=(8, 3000))).astype(np.float32)
    expected = torch.from_numpy(rows)
    for warper in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k),
        *[transformers.TopPLogitsWarper(top_p)] * (top_p < 1),
        transformers.MinPLogitsWarper(min_p),
    ):
        expected = warper(None, expected)
    result = ks.filter_logits(backend.array(rows), top_k, top_p, temperature=temperature, min_p=min_p)
    backend.assert_same(result, expected.numpy())
