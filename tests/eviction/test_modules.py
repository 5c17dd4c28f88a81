"""`IdLookup`'s options and `IdEmbedding`, against the model and against plain PyTorch."""

import copy
import io
import pickle
import re

import numpy as np
import pytest

import keysift as ks
from keysift.backends import backend_of
from keysift.hashing.eviction.ops import RESET_ROWS
from tests.backends import FLOATS
from tests.eviction.model import Model

torch = pytest.importorskip("torch")
optim = torch.optim

OPTIMIZERS = {
    "SGD": (lambda weights: optim.SGD(weights, 0.1, momentum=0.9), (False, True)),
    "Nesterov": (lambda weights: optim.SGD(weights, 0.1, momentum=0.9, nesterov=True), (True,)),
    "Adagrad": (lambda weights: optim.Adagrad(weights, 0.1, initial_accumulator_value=0.3), (False, True)),
    "Adam": (lambda weights: optim.Adam(weights, 0.1, amsgrad=True), (False,)),
    "AdamW": (lambda weights: optim.AdamW(weights, 0.1), (False,)),
    "SparseAdam": (lambda weights: optim.SparseAdam(weights, 0.1), (True,)),
}
EVERY_OPTIMIZER = pytest.mark.parametrize(
    ("name", "sparse"), [(name, sparse) for name, (_, kinds) in OPTIMIZERS.items() for sparse in kinds]
)


def drifting(step, shape=(3, 4)):
    return (np.random.default_rng(step).integers(0, 14, shape) + 3 * step) * 2**40


def train(embedding, optimizer, steps, forward=None):
    """Each step has two forward passes before its backward one."""
    forward = embedding if forward is None else forward
    for step in steps:
        optimizer.zero_grad()
        passes = [forward(torch.tensor(part).to(embedding.weight.device)) for part in drifting(step, (2, 3, 2))]
        (passes[0] * (passes[1] + 1)).sum().backward()
        optimizer.step()


def tracked(device, name="Adam", **options):
    embedding = ks.nn.IdEmbedding(12, 3, **options).to(device, torch.float64)
    optimizer = OPTIMIZERS[name][0](embedding.parameters())
    embedding.track(optimizer)
    return embedding, optimizer


def first_vectors(ids, dim=3, **options):
    return ks.nn.IdEmbedding(len(ids), dim, evict=None, **options).double()(torch.tensor(ids)).detach()


@pytest.mark.parametrize(("evict", "min_count"), [("lru", 1), ("lfu", 3), (None, 2)])
def test_id_lookup_follows_the_model(torch_backend, rng, evict, min_count):
    options = {"evict": evict, "min_count": min_count, "min_idle": 2 if evict else 1}
    lookup = ks.nn.IdLookup(10, **options).to(torch_backend.device)
    model, counter = Model(10, evict, 2 if evict else 2**62), Model(10, "lru")
    for step in range(40):
        ids, admit = drifting(step // 2, 12).tolist(), rng.random(12) < 0.7 if step % 3 else None
        known = np.array(model.lookup(ids)) >= 0
        allowed = ~known if admit is None else ~known & admit
        if min_count > 1:
            allowed = np.array([id >= 0 and counter.uses[id] >= min_count for id in counter.insert(ids, allowed)[0]])
        now = step // 2 if evict and step > 20 else None
        expected_new = model.insert(ids, known | allowed, now)[1]
        rows, new = lookup(torch_backend.array(ids), admit, now=now, return_new=True)
        assert (rows.tolist(), new.tolist()) == ([row % 11 for row in model.lookup(ids)], expected_new)
        if step % 10 == 5:
            saved, lookup = lookup.state_dict(), ks.nn.IdLookup(10, **options).to(torch_backend.device)
            lookup.load_state_dict(saved)
    before = lookup.state_dict()
    assert not lookup.eval()(torch_backend.array([1, *ids]), return_new=True)[1].any()
    torch.testing.assert_close({name: getattr(lookup, name) for name in before}, before)
    assert not evict or (lookup.uses.tolist(), lookup.indexer.clock.item()) == (model.uses, model.clock)


def test_checkpoints_with_and_without_options():
    plain, lookup = ks.nn.IdLookup(3), ks.nn.IdLookup(3, evict="lru", min_count=2)
    plain(torch.tensor([7, 8, 9]))
    lookup(torch.tensor([1, 1, 2]))
    good = lookup.state_dict()
    lookup.load_state_dict(plain.state_dict())
    assert lookup(torch.tensor([7, 2, 5, 5])).tolist() == [0, 3, 1, 1] and not hasattr(plain, "clock")
    for name, tensor in good.items():
        setattr(lookup, name, tensor)
    for change, message in [
        ({"last_used": torch.tensor([2, 0, 0])}, "last_used must lie from 0 to 1"),
        ({"candidate_uses": torch.tensor([-1, 0, 0])}, "uses must lie"),
        ({"uses": torch.tensor([1])}, "keys' shape"),
        ({"clock": torch.tensor(0.5)}, "float32"),
        ({"clock": None}, "Missing.*clock"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            lookup.load_state_dict({name: value for name, value in (good | change).items() if value is not None})
    with pytest.raises(ValueError, match="0-d"):
        lookup(torch.tensor([4]), now=torch.tensor([1, 2]))
    torch.testing.assert_close(pickle.loads(pickle.dumps(lookup)).state_dict(), good)


@EVERY_OPTIMIZER
def test_training_is_that_of_a_plain_embedding_whose_rows_are_reset_by_hand(torch_backend, name, sparse):
    embedding, optimizer = tracked(torch_backend.device, name, sparse=sparse)
    plain, model = torch.nn.Embedding(13, 3, 12, sparse=sparse).double(), Model(12, "lru")
    plain_optimizer = OPTIMIZERS[name][0](plain.parameters())
    torch.nn.init.zeros_(plain.weight)

    def by_hand(ids):
        keys = ids.flatten().tolist()
        rows, new, _ = model.insert(keys, now=0)
        for row, key in ((row, key) for row, key, is_new in zip(rows, keys, new, strict=True) if is_new):
            plain.weight.data[row] = first_vectors([key])[0]
            state = plain_optimizer.state[plain.weight]
            for kind in state.keys() - {"step"}:
                dense = state[kind].to_dense().index_fill(0, torch.tensor(row), 0.3 if kind == "sum" else 0)
                state[kind] = dense.to_sparse(1) if state[kind].is_sparse else dense
        return plain(torch.tensor(rows).view(ids.shape) % 13)

    for step in range(12):
        train(embedding, optimizer, [step])
        train(plain, plain_optimizer, [step], by_hand)
        model.insert([])
    assert embedding.lookup.keys.tolist() == model.keys and embedding.lookup.clock == 12
    torch.testing.assert_close(embedding.weight.cpu(), plain.weight)
    states = optimizer.state[embedding.weight].values()
    assert all(state._nnz() <= 13 for state in states if getattr(state, "is_sparse", False))


@EVERY_OPTIMIZER
def test_a_resumed_run_equals_an_unbroken_one(name, sparse):
    whole, resumed = (tracked("cpu", name, sparse=sparse, mode="mean", evict="lfu", min_count=2) for _ in range(2))
    train(*whole, range(6))
    torch.save([part.state_dict() for part in whole], file := io.BytesIO())
    for part, saved in zip(resumed, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(saved)
    train(*whole, range(6, 12))
    train(*resumed, range(6, 12))
    torch.testing.assert_close(resumed[0].state_dict(), whole[0].state_dict(), rtol=0, atol=0)


def test_pickles_name_only_the_public_module():
    saved = pickle.dumps([ks.nn.IdEmbedding(2, 2, min_count=2), ks.nn.SegmentTopK(1)], protocol=2)
    assert set(re.findall(rb"ckeysift[\w.]*", saved)) == {b"ckeysift.nn", b"ckeysift.storage.pickles"}


def test_first_vectors_depend_on_the_seed_and_the_id_alone():
    vectors = first_vectors(range(-500, 500), 33, init_range=0.3)
    assert torch.equal(first_vectors([7, -2], 33, init_range=0.3, key_dtype=torch.int64), vectors[[507, 498]])
    assert not (first_vectors([7], 33, init_range=0.3, seed=2**63) == vectors[507]).any()
    assert (vectors.histc(10, -0.3, 0.3) - 3300).abs().max() < 250 and vectors.abs().max() < 0.3
    assert (vectors.T.corrcoef() - torch.eye(33)).abs().max() < 0.15
    assert torch.equal(*(first_vectors([zero], key_dtype=torch.float32) for zero in (0.0, -0.0)))
    assert ks.nn.IdEmbedding(99, 99, evict=None).bfloat16()(torch.arange(99)).abs().max().item() <= 0.05


@pytest.mark.parametrize("dtype", FLOATS)
def test_first_vectors_are_the_same_on_every_device(gpu_backend, on_cpu, rng, dtype):
    rows, new, keys = rng.permutation(300), rng.random(300) < 0.5, rng.integers(-(2**63), 2**63, 300)

    def reset(array, keys):
        state = [array(np.ones((300, 67), dtype))]
        inputs = array(rows), array(new), None if keys is None else array(keys)
        backend_of(state[0], "matrix").update(RESET_ROWS, state, inputs, (), (0.3, -5))
        return state[0]

    for given in keys, None:
        gpu_backend.assert_same(reset(gpu_backend.array, given), on_cpu(reset, np.array, given))


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_leave_out_ids_without_a_row(torch_backend, mode):
    embedding, array = tracked(torch_backend.device, mode=mode)[0], torch_backend.array
    a, b = first_vectors([5, 6]).to(torch_backend.device)
    weights = array([1.0, 2, 3, 4]).requires_grad_() if mode == "sum" else None
    bags = embedding(array([5, 9, 6, 9]), array([0, 3, 3]), weights, admit=array([True, False, True, False]))
    torch.testing.assert_close(bags, torch.stack([a + 3 * b if mode == "sum" else (a + b) / 2, 0 * a, 0 * a]))
    (bags.sum() + embedding(array([[7, 8]])).sum()).backward()
    assert embedding.eval()(array([[1, 2]])).tolist() == [[0, 0, 0]] and embedding.lookup.count == 4


def test_bad_calls_change_nothing():
    embedding, ids = ks.nn.IdEmbedding(4, 2, mode="mean"), torch.tensor([[1, 2]])
    for error, message, call in [
        (ValueError, "track", lambda: embedding(ids)),
        (ValueError, "track", lambda: copy.deepcopy(tracked("cpu")[0])(ids)),
        (ValueError, "flat with them", lambda: embedding(ids[0], now=1)),
        (TypeError, "offsets", lambda: embedding(ids[0], [0], now=1)),
        (ValueError, "per_sample_weights", lambda: embedding(ids, None, ids.float(), now=1)),
        (TypeError, "RMSprop", lambda: embedding.track(optim.RMSprop(embedding.parameters()))),
        (ValueError, "does not update", lambda: embedding.track(tracked("cpu")[1])),
        (ValueError, "need bags", lambda: ks.nn.IdEmbedding(4, 2)(ids[0], ids[0], now=1)),
        (ValueError, "now needs", lambda: ks.nn.IdEmbedding(4, 2, evict=None)(ids, now=1)),
        (ValueError, "mode", lambda: ks.nn.IdEmbedding(4, 2, mode="max")),
        (ValueError, "init_range", lambda: ks.nn.IdEmbedding(4, 2, init_range=-1)),
        (ValueError, "min_count", lambda: ks.nn.IdEmbedding(4, 2, min_count=0)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert (embedding.lookup.count, embedding.lookup.clock) == (0, 0)


def test_modules_under_torch_compile(torch_backend):
    torch.compiler.reset()
    compiler = "inductor" if torch_backend.on_gpu else "aot_eager"
    eager, compiled = (tracked(torch_backend.device, min_count=2) for _ in range(2))
    train(*eager, range(8))
    train(*compiled, range(8), torch.compile(compiled[0], fullgraph=True, backend=compiler))
    torch.testing.assert_close(compiled[0].state_dict(), eager[0].state_dict())
    lookup = torch.compile(compiled[0].lookup, fullgraph=True, backend=compiler)
    ids, admit = torch_backend.array(drifting(9)), torch_backend.array(drifting(1) % 3 > 0)
    options = {"now": torch_backend.array(20), "return_new": True}
    torch.testing.assert_close(lookup(ids, admit, **options), eager[0].lookup(ids, admit, **options))


@pytest.mark.parametrize("mode", [None, "sum"])
def test_a_whole_training_step_in_a_cuda_graph(torch_backend, mode):
    if not torch_backend.on_gpu:
        pytest.skip("needs a GPU")
    ids, results = torch_backend.array(drifting(0)), []
    for captured in False, True:
        embedding = ks.nn.IdEmbedding(12, 3, mode=mode, min_count=2).cuda()
        embedding.track(optimizer := optim.Adam(embedding.parameters(), 0.1, capturable=True))

        def step(embedding=embedding, optimizer=optimizer):
            optimizer.zero_grad()
            embedding(ids).cos().sum().backward()
            optimizer.step()

        ids.copy_(torch.tensor(drifting(0)))
        step()
        if captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
        for number in range(1, 10):
            ids.copy_(torch.tensor(drifting(number)))
            graph.replay() if captured else step()
        results.append(embedding.state_dict())
    torch.testing.assert_close(*results)
