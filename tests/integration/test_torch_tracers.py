"""PyTorch's tracers other than Dynamo: the right result, or an error that names the cause."""

import numpy as np
import pytest

import keysift as ks
from tests import processes
from tests.integration.calls import CONTAINERS, FUNCTIONS, assert_same_trees, batch, new_container

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


TRACERS = {
    "export": lambda function, inputs: torch.export.export(Calling(function), tuple(inputs)).module(),
    "make_fx": lambda function, inputs: make_fx(lambda *inputs: function(*inputs))(*inputs),
    "pre_dispatch": lambda function, inputs: make_fx(lambda *inputs: function(*inputs), pre_dispatch=True)(*inputs),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_traced_functions_work_on_new_data(torch_backend, rng, tracer):
    for function, make in FUNCTIONS.values():
        first, second = ([torch_backend.array(array) for array in make(rng, 200)] for _ in range(2))
        assert_same_trees(torch_backend, TRACERS[tracer](function, first)(*second), function(*second))


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", CONTAINERS)
def test_traced_containers_work_on_new_data(torch_backend, rng, name, tracer):
    step, (ours, twin) = CONTAINERS[name][0], (new_container(name, torch_backend) for _ in range(2))
    first, *others = ([torch_backend.array(array) for array in batch(rng, 50)] for _ in range(3))
    traced = TRACERS[tracer](lambda *inputs: step(ours, *inputs), first)
    ours.clear()  # `make_fx` runs what it traces.
    for inputs in others:
        assert_same_trees(torch_backend, traced(*inputs), step(twin, *inputs))
    assert len(ours) == len(twin) > 0


@pytest.mark.parametrize("tracer", TRACERS)
def test_calls_that_cannot_be_traced_say_so(torch_backend, tracer):
    keys, ix, unsettled = torch_backend.array([7, 3, 7]), new_container("Indexer", torch_backend), ks.Indexer()
    for call in unsettled.insert, lambda _: ix.keys(), lambda _: ks.Indexer(key_dtype=torch.int64):
        with pytest.raises(RuntimeError, match="cannot be exported or traced"):
            TRACERS[tracer](call, [keys])
    assert len(unsettled) == 0
    with pytest.raises(TypeError, match="is being traced"):
        TRACERS[tracer](ks.unique, [keys])


def test_exported_batches_may_have_any_length(torch_backend):
    lookup = ks.nn.IdLookup(4).to(torch_backend.device)
    model, lengths = Calling(lambda ids: ks.merge(lookup(ids), ids).keys), ({0: torch.export.Dim("n")},)
    program = torch.export.export(model, (torch_backend.array([7, 3, 7]),), dynamic_shapes=(lengths,))
    assert program.module()(torch_backend.array([1, 5, 6, 7, 8])).tolist() == [0, 1, 1, 2, 3, 4, 5, 6, 7, 8]


def test_symbolic_trace_is_refused():
    for model in ks.nn.IdLookup(4), ks.nn.SegmentTopK(1), lambda probs: ks.sample(probs), lambda a: ks.merge(a, a):
        with pytest.raises(TypeError, match="symbolic_trace"):
            torch.fx.symbolic_trace(model)


def test_torch_func_under_a_tracer(torch_backend):
    def best(scores):
        return ks.topk(scores, 1).values.sum()

    scores, ix = torch_backend.array([[1.0, 3.0], [5.0, 2.0]]), new_container("Indexer", torch_backend)
    assert TRACERS["make_fx"](torch.func.grad(best), [scores])(-scores).tolist() == [[1, 0], [0, 1]]
    assert TRACERS["make_fx"](torch.vmap(best), [scores])(-scores).tolist() == [-1, -2]
    with pytest.raises(TypeError, match=r"torch\.func\.vmap"):
        TRACERS["make_fx"](torch.vmap(lambda scores: ix.lookup(scores.int())), [scores])


def test_torchscript_is_refused(torch_backend):
    def best(scores):
        return ks.topk(scores, 1)[1]

    keys, lookup = torch_backend.array([7, 3, 7]), ks.nn.IdLookup(4).to(torch_backend.device)
    for traced in best, lambda keys: ks.unique(keys), lookup:
        with pytest.raises(RuntimeError, match=r"TorchScript .* cannot hold keysift's calls"):
            torch.jit.trace(traced, keys)
    for scripted in best, ks.merge, torch.nn.Sequential(lookup), ks.nn.SegmentTopK(1):
        with pytest.raises(RuntimeError, match=r"TorchScript .* cannot hold keysift's calls"):
            torch.jit.script(scripted)


@pytest.mark.parametrize("tracer", [*TRACERS.values(), torch.jit.trace], ids=[*TRACERS, "jit"])
def test_calls_beside_a_trace_run_at_once(torch_backend, tracer):
    on_host, ix = ks.Indexer(), new_container("Indexer", torch_backend)
    ix.insert([5, 6])

    def shift(x):
        return x + int(on_host.insert(np.array([70, 10]))[1]) + int(ks.topk([1, 9, 2], 1).values[0]) + len(ix)

    assert tracer(shift, [torch_backend.array([0])])(torch_backend.array([100])).tolist() == [112]


def test_exported_programs_in_another_process(tmp_path):
    lookup, ids = ks.nn.IdLookup(4), torch.tensor([7, 3])
    lookup(ids)
    programs = {
        "function": torch.export.export(Calling(lambda ids: ks.topk(ids, 1).indices), (ids,)),
        "strict": torch.export.export(lookup.eval(), (ids,), strict=True),
        "lookup": torch.export.export(lookup, (ids,)),
    }
    for name, program in programs.items():
        torch.export.save(program, tmp_path / f"{name}.pt2")
    assert torch.export.load(tmp_path / "lookup.pt2").module()(torch.tensor([3, 9])).tolist() == [1, 4]
    code = f"""
        import torch, keysift.nn
        own = [keysift.nn.IdLookup(4) for _ in range(1000)]
        for name in {list(programs)}:
            try:
                print(torch.export.load({str(tmp_path)!r} + f"/{{name}}.pt2").module()(torch.tensor([3, 7])).tolist())
            except RuntimeError as error:
                print("lives in the process that exported it" in str(error))
        """
    assert processes.run(code).split() == ["[1]", "True", "True"]


def test_a_first_call_beside_an_export_compiles(tmp_path):
    code = """
        import torch, keysift as ks

        class Shift(torch.nn.Module):
            def forward(self, x):
                return x + int(ks.merge([1, 3], [2], check=False).index[1])

        print(torch.export.export(Shift(), (torch.zeros(1),), strict=False).module()(torch.ones(1)).item())
        """
    assert processes.run(code, KEYSIFT_CACHE_DIR=tmp_path) == "3.0"
