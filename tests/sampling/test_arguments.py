"""Shapes, layouts, kinds of parameter, generators and bad input."""

import doctest

import numpy as np
import pytest

import keysift as ks
from keysift.backends.numpy import NumpyBackend
from keysift.sampling import calls
from tests.backends import FLOATS, INTEGERS, bfloat16


@pytest.fixture
def rows(rng):
    return rng.random((6, 300)).astype(np.float32)


def test_the_docstring_examples():
    result = doctest.testmod(calls)
    assert (result.failed, result.attempted > 0) == (0, True)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("top_k", [0, 5])
def test_views_act_as_their_copies(backend, rng, dtype, top_k):
    padded = rng.random((2, 3, 1031)).astype(dtype)
    padded[..., :3] = padded[..., 1003:] = 1e6
    for view in (np.s_[..., 3:1003], np.s_[:, 1, 5:1002], np.s_[:, :2, 4:1000], np.s_[..., 3:1003:2], np.s_[1, 2, 5:7]):
        strided, dense = backend.array(padded)[view], backend.array(padded[view])
        for call in (lambda x: ks.sample(x, top_k, 0.9, seed=3), lambda x: ks.filter_logits(x, top_k, 0.9)):
            backend.assert_same(call(strided), backend.numpy(call(dense)))


def test_sliced_and_expanded_views_are_read_in_place(rng, monkeypatch):
    padded = rng.random((2, 3, 4, 50)).astype(np.float32)
    views = padded[:, :2, 0, 3:], padded[:, :2], padded[..., :3, 1:], np.broadcast_to(padded[:, 0, :1], (2, 5, 50))
    expected = [ks.sample(view.copy(), seed=1) for view in views]
    monkeypatch.setattr(NumpyBackend, "_adopt", None)
    for view, tokens in zip(views, expected, strict=True):
        np.testing.assert_array_equal(ks.sample(view, seed=1), tokens)


@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (1, 3)], ids=str)
def test_parameters_broadcast(backend, rng, rows, shape):
    def arguments(to):
        top_k, offset, counts, allowed = (backend.array(np.broadcast_to(each, to + each.shape[2:])) for each in small)
        return {"top_k": top_k, "offset": offset}, {"allowed": allowed, "penalties": ks.Penalties(counts, None, top_k)}

    small = *rng.integers(1, 50, (2, *shape)), rng.integers(2, size=(*shape, 300)), rng.random((*shape, 300)) < 0.5
    rows, (plain, edits), (full, full_edits) = (
        backend.array(rows.reshape(2, 3, 300)),
        arguments(shape),
        arguments((2, 3)),
    )
    for given, expected in (plain, full), (plain | edits, full | full_edits):
        backend.assert_same(
            ks.sample_logits(rows, seed=1, **given), backend.numpy(ks.sample_logits(rows, seed=1, **expected))
        )


def test_broadcast_and_read_only_rows(rows):
    repeated = np.broadcast_to(rows[0], (5, 300))
    np.testing.assert_array_equal(ks.sample(repeated, seed=1), ks.sample(repeated.astype(">f4"), seed=1))


@pytest.mark.parametrize("shape", [(4,), (2, 3, 4), (0, 4), (2, 0, 4), (3, 0)], ids=str)
def test_shapes(backend, shape):
    values = backend.array(np.ones(shape, np.float32))
    top_k = backend.array(np.ones(shape[:-1], np.int32))
    tokens, logprobs = ks.sample_logits(values, top_k, seed=0, logprobs="filtered")
    np.testing.assert_array_equal(backend.numpy(tokens), np.full(shape[:-1], 0 if shape[-1] else -1))
    backend.assert_same(logprobs, np.full(shape[:-1], 0 if shape[-1] else -np.inf, np.float32))
    assert backend.numpy(ks.filter_probs(values)).shape == shape


def test_parameters_of_every_type_agree(backend, rows):
    rows = backend.array(rows)
    expected = backend.numpy(ks.sample_logits(rows, 90, 0.75, temperature=2, min_p=0.875, seed=7, offset=3))
    for integer, real in zip(INTEGERS, FLOATS * 2, strict=True):
        for shape in ((), (6,)):
            k, offset = (backend.array(np.full(shape, number, integer)) for number in (90, 3))
            p, temperature, min_p = (backend.array(np.full(shape, number, real)) for number in (0.75, 2, 0.875))
            seed = backend.array(7, integer)
            tokens = ks.sample_logits(rows, k, p, temperature=temperature, min_p=min_p, seed=seed, offset=offset)
            backend.assert_same(tokens, expected)
    mixed = {"temperature": np.full(6, 2), "min_p": np.float32(0.875), "seed": np.uint8(7), "offset": (3,) * 6}
    backend.assert_same(ks.sample_logits(rows, [90] * 6, [0.75] * 6, **mixed), expected)


def test_a_seed_is_64_bits_signed_or_not(backend, rows):
    rows = backend.array(rows)
    expected = backend.numpy(ks.sample(rows, seed=[-1, 2**63] * 3))
    backend.assert_same(ks.sample(rows, seed=np.array([2**64 - 1, 2**63] * 3, np.uint64)), expected)
    for seed, dtype in ((2**32 - 1, np.uint32), (-1, np.int32)):
        backend.assert_same(ks.sample(rows, seed=backend.array(seed, dtype)), backend.numpy(ks.sample(rows, seed=seed)))
    assert (backend.numpy(ks.sample(rows, seed=2**32)) != backend.numpy(ks.sample(rows, seed=0))).any()


def test_nan_in_an_array_is_off(backend, rows):
    rows, off = backend.array(rows), backend.array(np.full(6, np.nan, np.float32))
    backend.assert_same(ks.filter_logits(rows, -1, off, temperature=off, min_p=off), backend.numpy(rows))


def test_numpy_generators(rows):
    draws = [ks.sample(rows, generator=np.random.default_rng(seed)).tolist() for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]
    assert ks.sample(rows).tolist() != ks.sample(rows).tolist()


def test_torch_generators(torch_backend, rows):
    torch, rows = torch_backend.torch, torch_backend.array(rows)
    generator = torch.Generator(torch_backend.device)
    for reseed, source in ((torch.manual_seed, None), (generator.manual_seed, generator)):
        runs = []
        for _ in range(2):
            reseed(4)
            runs.append([ks.sample(rows, generator=source).tolist() for _ in range(2)])
        assert runs[0] == runs[1]
        assert runs[0][0] != runs[0][1]


def test_graph_replays_draw_anew_and_read_their_seeds(torch_backend):
    if not torch_backend.on_gpu:
        pytest.skip("needs CUDA graphs")
    torch = torch_backend.torch
    logits, step = torch.zeros(1024, device="cuda"), torch.zeros((), dtype=torch.int64, device="cuda")
    expected = [int(ks.sample_logits(logits, seed=1, offset=offset)) for offset in range(1, 101)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step += 1
        unseeded, seeded = ks.sample_logits(logits), ks.sample_logits(logits, seed=1, offset=step)
    replays = [graph.replay() or (int(unseeded), int(seeded)) for _ in range(100)]
    assert len({token for token, _ in replays}) >= 80
    assert [token for _, token in replays] == expected


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"top_k": 5.0}, TypeError, "top_k must be an integer"),
        ({"top_k": True}, TypeError, "top_k must be an integer"),
        ({"offset": None}, TypeError, "offset must be an integer"),
        ({"top_k": [1.0] * 6}, TypeError, "top_k must be an integer"),
        ({"top_k": np.ones(6)}, TypeError, "top_k must hold integers"),
        ({"top_k": np.ones(5, int)}, ValueError, r"top_k must be a scalar or have the shape \(6,\)"),
        ({"top_p": np.ones((6, 1))}, ValueError, r"top_p .* got the shape \(6, 1\)"),
        ({"seed": np.ones(1, int)}, ValueError, r"seed .* got the shape \(1,\)"),
        ({"top_p": "0.9"}, TypeError, "top_p must be a number"),
        ({"top_p": np.ones(6, bool)}, TypeError, "top_p must hold numbers"),
        ({"top_p": np.nan}, ValueError, "top_p must be a number, got NaN"),
        ({"min_p": np.float32("nan")}, ValueError, "min_p must be a number, got NaN"),
        ({"temperature": "hot"}, TypeError, "temperature must be a number"),
        ({"seed": 1.5}, TypeError, "seed must be an integer"),
        ({"seed": 2**64}, ValueError, "seed must fit in 64 bits"),
        ({"seed": 1, "generator": np.random.default_rng(0)}, ValueError, "seed and generator"),
        ({"generator": 5}, TypeError, "generator must be"),
        ({"default": 0.5}, TypeError, "default must be an integer"),
        ({"default": 2**63}, ValueError, "default must fit"),
        ({"logprobs": True}, ValueError, "logprobs must be"),
        ({"top_p_over": "min_p"}, ValueError, "top_p_over must be"),
        ({"top_logprobs": 1025}, ValueError, "top_logprobs must be at most 1024"),
        ({"top_logprobs": True}, TypeError, "top_logprobs must be an integer"),
        ({"allowed": np.ones((6, 300), np.int32)}, ValueError, "make it bool, or pack it into 10 words"),
        ({"allowed": np.ones((6, 300))}, TypeError, "allowed must be bool, or int32 words"),
        ({"allowed": np.ones((5, 300), bool)}, ValueError, r"allowed must have the leading shape \(6,\)"),
        ({"allowed": True}, ValueError, "allowed must have at least one axis"),
        ({"allowed_rows": [0] * 6}, ValueError, "allowed_rows needs `allowed`"),
        ({"bias": {3: 1.0}}, TypeError, "bias must be a ks.Bias"),
        ({"bias": ks.Bias([1, 2], [1.0])}, ValueError, "must be equally long"),
        ({"bias": ks.Bias(np.ones(1), [1.0])}, TypeError, "bias.ids must hold integers"),
        ({"penalties": ks.Penalties(None)}, TypeError, "penalties.counts must be an array"),
        ({"penalties": ks.Penalties(np.ones((6, 9), int))}, ValueError, "a count for each of 300 tokens"),
        ({"penalties": ks.Penalties(np.ones(300, int), repetition=0)}, ValueError, "repetition must be above 0"),
        ({"slots": [0] * 6, "top_k": [1] * 3, "top_p": [1.0] * 4}, ValueError, r"top_p .* \(3,\), one for each slot"),
        ({"slots": np.ones(6)}, TypeError, "slots must hold integers"),
    ],
)
def test_bad_parameters(backend, rows, arguments, error, message):
    if backend.library == "jax" and arguments.keys() == {"generator"}:
        pytest.skip("JAX has no generators")
    with pytest.raises(error, match=message):
        ks.sample_logits(backend.array(rows), **{"seed": None if "generator" in arguments else 0, **arguments})


def test_bad_values(backend):
    with pytest.raises(TypeError, match="probs must be float32, float16, bfloat16 or float64, got int32"):
        ks.sample(backend.array([1, 2], np.int32), seed=0)
    with pytest.raises(ValueError, match=r"logits must have the shape \[..., vocab\]"):
        ks.filter_logits(backend.array(1, np.float32))
    with pytest.raises(ValueError, match="at most 8388608"):
        ks.sample(backend.array(np.zeros((0, 2**23 + 1), np.float16)), seed=0)


def test_none_switches_a_filter_off(backend):
    rows = np.array([[1, 3, 2], [1, 3, 2]], np.float32)
    backend.assert_same(ks.filter_logits(backend.array(rows), None, None, temperature=None, min_p=None), rows)
    filtered = ks.filter_logits(backend.array(rows), [None, 1], [None, 0.5], temperature=[None, 2])
    backend.assert_same(filtered, [[1, 3, 2], [-np.inf, 1.5, -np.inf]])
