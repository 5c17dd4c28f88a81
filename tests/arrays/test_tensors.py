"""Every argument of every call takes an odd tensor as the plain one that it stands for, or says how to get that."""

import warnings

import numpy as np
import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils import _pytree

import keysift as ks
from keysift.backends import backend_on

ARGUMENTS = {
    "keys": [7, 3, 7],
    "sorted": [1, 4, 4],
    "scores": [0.5, 2.0, 1.0],
    "mask": [True, False, True],
    "row_ptr": [0, 1, 3],
    "groups": [0, 0, 1],
    "each": [2, 1],
    "rows": [[0.1, 0.6, 0.3], [0.5, 0.2, 0.3]],
    "limit": 5,
}


def map_calls(a, b):
    m = ks.HashMap(device=b("keys").device)
    m.insert(a("keys"), a("scores"), mask=a("mask"))
    found = m.get(a("keys"), a("scores"))
    m.erase(a("keys"), mask=a("mask"))
    return found, m.size


def indexer_calls(a, b):
    ix = ks.Indexer(device=b("keys").device)
    table = ix.index_put(a("scores"), a("keys"), a("scores"))
    return table, ix.index_select(a("scores"), a("sorted"), default=a("scores")), ix.decode(a("groups"))


def queue_calls(a, b):
    queue = ks.PriorityQueue(device=b("keys").device)
    queue.push(b("keys"), {"x": b("scores")})
    queue.push(a("keys"), {"x": a("scores")}, mask=a("mask"))
    return queue.pop(4, limit=a("limit"))


def numpy_calls(a, b):
    return [torch.from_numpy(ks.merge(np.array([2, 5]), a("sorted")).keys)]


CALLS = {
    "map": map_calls,
    "indexer": indexer_calls,
    "queue": queue_calls,
    "numpy": numpy_calls,
    "unique": lambda a, b: ks.unique(a("keys"), return_inverse=True),
    "merge": lambda a, b: ks.merge_by_key(a("sorted"), [a("scores")], a("sorted"), [a("scores")]),
    "segments": lambda a, b: ks.segment_topk_mask(a("row_ptr"), a("scores"), a("each"), check=True),
    "groups": lambda a, b: ks.group_topk(a("groups"), a("scores"), 1, 2),
    "sample": lambda a, b: ks.sample(a("rows"), a("each"), seed=a("each"), offset=a("limit")),
}


def with_one_odd(call, device, make):
    """Yields the call once for each of its arguments, which is then made odd."""

    def run(chosen):
        def plain(name):
            return torch.tensor(ARGUMENTS[name], device=device)

        def argument(name):
            seen.append(name)
            return make(plain(name)) if len(seen) == chosen else plain(name)

        seen.clear()
        return _pytree.tree_leaves(call(argument, plain))

    seen = []
    expected = run(0)
    for chosen in range(1, len(seen) + 1):
        yield expected, lambda chosen=chosen: run(chosen)


class Tagged(torch.Tensor):
    pass


def negated_lazily(tensor):
    return tensor if tensor.dtype == torch.bool else torch._neg_view(-tensor)


def freed(tensor):
    """A view at an offset, whose address is therefore not 0."""
    view = torch.stack([tensor, tensor])[1]
    view.untyped_storage().resize_(0)
    return view


def masked(tensor):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.masked.masked_tensor(tensor, torch.zeros_like(tensor, dtype=torch.bool))


class Sealed(torch.Tensor):
    @staticmethod
    def __new__(cls, tensor):
        return cls._make_wrapper_subclass(cls, tensor.shape, dtype=tensor.dtype, device=tensor.device)

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        raise NotImplementedError


STANDS_FOR = {
    "collective": AsyncCollectiveTensor,
    "parameter": lambda tensor: torch.nn.Parameter(tensor, tensor.is_floating_point()),
    "subclass": lambda tensor: tensor.as_subclass(Tagged),
    "negated": negated_lazily,
}
REFUSED = {
    "freed": (freed, "lost its memory"),
    "masked": (masked, "to_tensor"),
    "sealed": (Sealed, "Sealed"),
    "sparse": (lambda tensor: tensor.to_sparse(), "to_dense"),
    "jagged": (lambda tensor: torch.nested.nested_tensor([tensor.reshape(-1)], layout=torch.jagged), "offsets"),
    "nested": (lambda tensor: torch.nested.nested_tensor([tensor.reshape(-1)]), "to_padded_tensor"),
    "functional": (torch._to_functional_tensor, "torch.func"),
    "lazy": (lambda tensor: torch.nn.UninitializedBuffer(device=tensor.device), "lazy module"),
}


@pytest.mark.parametrize("kind", STANDS_FOR)
def test_a_tensor_gives_the_result_of_the_plain_one(torch_backend, kind):
    for call in CALLS.values():
        for expected, run in with_one_odd(call, torch_backend.device, STANDS_FOR[kind]):
            for result, wanted in zip(run(), expected, strict=True):
                assert type(result) is torch.Tensor
                torch.testing.assert_close(result, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("kind", REFUSED)
def test_a_tensor_that_stands_for_no_plain_one_is_refused(torch_backend, kind):
    make, remedy = REFUSED[kind]
    for call in CALLS.values():
        for _, run in with_one_odd(call, torch_backend.device, make):
            with pytest.raises(TypeError, match=remedy):
                run()


def test_geometric_indices(torch_backend):
    import torch_geometric

    edges = torch_geometric.EdgeIndex(torch_backend.array([[0, 0, 1], [2, 1, 0]]), sort_order="row")
    torch_backend.assert_same(ks.unique(torch_geometric.Index(torch_backend.array([0, 0, 1]))), [0, 1])
    torch_backend.assert_same(ks.unique(edges), [0, 1, 2])
    torch_backend.assert_same(ks.group_topk(edges[0], torch_backend.array([1.0, 3.0, 2.0]), 1, 2).indices, [[1], [2]])


def test_a_distributed_tensor_is_refused():
    from torch.distributed.tensor import DeviceMesh, distribute_tensor

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = DeviceMesh("cpu", [0])
        for call in CALLS.values():
            for _, run in with_one_odd(call, "cpu", lambda tensor: distribute_tensor(tensor, mesh)):
                with pytest.raises(TypeError, match="full_tensor"):
                    run()
    finally:
        torch.distributed.destroy_process_group()


def test_zero_tensors_conjugates_and_gradients(torch_backend):
    device, keys = torch_backend.device, torch_backend.array([1, 2])
    torch_backend.assert_same(ks.unique(torch._efficientzerotensor(3, dtype=torch.int64, device=device)), [0])
    values = torch_backend.array([1j, 2j])
    assert ks.merge_by_key(keys, values.conj(), keys, values)[1].tolist() == [-1j, 1j, -2j, 2j]
    for wrap in (STANDS_FOR["subclass"], lambda scores: AsyncCollectiveTensor(keys * 0.0) + scores):
        scores = torch.tensor([1.0, 3.0], device=device, requires_grad=True)
        ks.topk(wrap(scores), 1).values.sum().backward()
        assert scores.grad.tolist() == [0, 1]


def test_a_table_is_changed_in_place_or_refused_before_keys_are_added(torch_backend):
    ix, table = ks.Indexer(device=torch_backend.device), torch_backend.array([0.0, 0.0])
    with pytest.raises(TypeError, match="table has lost its memory"):
        ix.index_put_(freed(table), [5], [1.0])
    ix.index_put_(AsyncCollectiveTensor(table), [7, 3], [1.0, 2.0])
    assert (table.tolist(), ix.keys().tolist()) == ([1, 2], [7, 3])


def test_fake_tensors_and_transforms_leave_a_container_alone(torch_backend):
    keys, m = torch_backend.array([7, 3]), ks.HashMap(device=torch_backend.device)
    m.insert(keys, keys)
    fake = torch._subclasses.FakeTensorMode().from_tensor(keys)
    for call in (ks.unique, m.get, ks.Indexer().insert, lambda x: m.insert(keys, x), lambda x: ks.merge(keys, x)):
        with pytest.raises(TypeError, match="real tensor"):
            call(fake)
    for transform in (torch.func.functionalize, torch.vmap):
        with pytest.raises(TypeError, match=r"torch\.func"):
            transform(lambda x: m.insert(x, 0) or x)(keys)
    assert m.get(keys).tolist() == [7, 3]


def test_the_compiled_operator_checks_its_tensors(torch_backend):
    best = torch.compile(lambda scores: ks.topk(scores, 1).indices, fullgraph=True, backend="eager")
    scores = torch_backend.array([1.0, 3.0])
    assert best(scores).tolist() == best(AsyncCollectiveTensor(scores)).tolist() == [1]
    with pytest.raises(TypeError, match="lost its memory"):
        best(freed(scores))


def test_only_an_absent_array_has_address_zero(torch_backend, monkeypatch):
    seen = []

    class Probe:
        scalars = 0

        def results(self, options, given, absent):
            return [given]

        def cpu(self, options, *buffers):
            seen.extend(buffer.address if buffer else 0 for buffer in buffers)

        def cuda(self, *arguments):
            pass

    if torch_backend.on_gpu:
        monkeypatch.setattr("keysift.backends.gpu.replayer", lambda *_: lambda *sources: seen.extend(sources[2:]))

    empty = torch_backend.array([], "f4")
    backend_on("torch", torch_backend.device).run(Probe(), (empty, None))
    assert [address != 0 for address in seen] == [True, False, True]
