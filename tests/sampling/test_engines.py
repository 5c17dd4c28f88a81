"""The edits and logprobs mean what they do in Transformers and vLLM."""

import numpy as np
import pytest

import keysift as ks


def test_transformers_processors_keep_the_same_logits():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    logits, banned, bias = 2 * torch.randn(8, 500), list(range(0, 500, 7)), {3: 4.0, 7: 50.0, 11: -2.5}
    history = logits.topk(40).indices[:, torch.randint(40, (30,))]
    processors = [
        transformers.SuppressTokensLogitsProcessor(banned),
        transformers.SequenceBiasLogitsProcessor([[[token], value] for token, value in bias.items()]),
        transformers.RepetitionPenaltyLogitsProcessor(1.3),
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(40),
        transformers.TopPLogitsWarper(0.9),
        transformers.MinPLogitsWarper(0.02),
    ]
    expected = transformers.LogitsProcessorList(processors)(history, logits.clone())
    counts = torch.zeros(8, 500, dtype=torch.int32).scatter_add(1, history, torch.ones(8, 30, dtype=torch.int32))
    arguments = {"top_k": 40, "top_p": 0.9, "temperature": 0.7, "min_p": 0.02, "allowed": np.arange(500) % 7 > 0}
    arguments |= {"bias": ks.Bias(list(bias), list(bias.values())), "penalties": ks.Penalties(counts, repetition=1.3)}
    torch.testing.assert_close(ks.filter_logits(logits, **arguments), expected)
    result = ks.sample_logits(logits, seed=0, logprobs="filtered", top_logprobs=5, **arguments)
    torch.testing.assert_close(result.top_logprobs, expected.log_softmax(1).topk(5).values)


def test_vllm_edits_and_scores_alike(torch_backend):
    if not torch_backend.on_gpu:
        pytest.skip("vLLM's kernels need a GPU")
    scoring = pytest.importorskip("vllm.v1.worker.gpu.sample.logprob")
    from benchmarks import serving

    torch = torch_backend.torch
    with torch.device("cuda"):
        batch = serving.make_batch(8, 1)
    edited, ours = ks.filter_logits(batch.logits, **serving.stage_of(batch)), serving.WithKeysift.scored(batch)
    torch.testing.assert_close(edited, serving.WithVllm.edit(batch))
    _, logprobs, ranks = scoring.compute_topk_scores(batch.logits, serving.TOP_N, ours.tokens)[:3]
    torch.testing.assert_close(torch.column_stack([ours.logprobs, ours.top_logprobs]), logprobs)
    assert torch.equal(ours.ranks, ranks.long())
