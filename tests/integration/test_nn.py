import copy
import io

import pytest

import keysift as ks

torch = pytest.importorskip("torch")


def test_segment_topk_module(torch_backend):
    best = ks.nn.SegmentTopK(1)(torch_backend.array([0, 3, 5]), torch_backend.array([2.0, 9, 4, 7, 1]))
    assert best.indices.tolist() == [[1], [3]]


def test_id_lookup_admits_in_training_only(torch_backend):
    lookup, array = ks.nn.IdLookup(3).to(torch_backend.device), torch_backend.array
    assert lookup(array([70, 10, 70]), admit=array([False, True, False])).tolist() == [3, 0, 3]
    assert lookup(array([10, 70, 70]), admit=array([False, False, True])).tolist() == [0, 1, 1]
    assert lookup.eval()(array([[5, 70]])).tolist() == [[3, 1]]
    assert lookup.train()(array([-1, 6, 10])).tolist() == [2, 3, 0]


def test_id_lookup_state_dict_holds_plain_tensors(torch_backend):
    model = torch.nn.Sequential(ks.nn.IdLookup(4), torch.nn.Embedding(5, 2))
    model[0](torch.tensor([2**62, 0, -7]))
    model.to(torch_backend.device).half()
    saved = model.state_dict()
    assert (saved["0.keys"].tolist(), saved["0.count"].tolist()) == ([2**62, 0, -7, 0], 3)
    assert torch_backend.owns(saved["0.keys"]) and not list(model.buffers())

    file = io.BytesIO()
    torch.save(saved, file)
    other = torch.nn.Sequential(ks.nn.IdLookup(4), torch.nn.Embedding(5, 2))
    other[0](torch.tensor([8, 9]))
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert copy.deepcopy(other)[0](torch.tensor([-7, 9, 0])).tolist() == [2, 3, 1]
    assert other[0].eval()(torch.tensor([9])).tolist() == [4]


@pytest.mark.parametrize(
    ("keys", "count", "message"),
    [([1, 1], 2, "distinct"), ([1, 2, 3], 3, "capacity of 2"), ([1], 2, "count of 2"), ([0.5], 1, "float32")],
)
def test_a_bad_state_dict_changes_nothing(keys, count, message):
    lookup = ks.nn.IdLookup(2)
    lookup(torch.tensor([5]))
    with pytest.raises(RuntimeError, match=message):
        lookup.load_state_dict({"keys": torch.tensor(keys), "count": torch.tensor(count)})
    with pytest.raises(RuntimeError, match=r"(?s)Missing.*count.*Unexpected.*extra"):
        lookup.load_state_dict({"keys": torch.tensor(keys), "extra": torch.tensor(0)})
    assert lookup.eval()(torch.tensor([5, 1])).tolist() == [0, 2]
