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


def new_model():
    return torch.nn.Sequential(ks.nn.IdLookup(4), torch.nn.Embedding(5, 2))


def rows_of(lookup):
    return lookup.eval()(torch.tensor([0, 2**62, -7, 9])).tolist()


@pytest.fixture
def trained():
    model = new_model()
    model(torch.tensor([2**62, 0, -7]))
    return model


def test_id_lookup_state_is_attributes_that_can_be_assigned(trained):
    lookup = ks.nn.IdLookup(4)
    assert (trained[0].keys.tolist(), trained[0].count.tolist()) == ([2**62, 0, -7, 0], 3)
    lookup.count = trained[0].count
    with pytest.raises(RuntimeError, match="assign both"):
        rows_of(lookup)
    lookup.keys = trained[0].keys
    assert rows_of(lookup) == [1, 0, 2, 4] and not [*lookup.parameters(), *lookup.buffers()]


def test_id_lookup_in_distributed_checkpoints_and_safetensors(trained, tmp_path):
    from safetensors.torch import load_model, save_model
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    set_model_state_dict(first := new_model(), get_model_state_dict(trained))
    save_model(trained, tmp_path / "model")
    load_model(second := new_model(), tmp_path / "model")
    assert rows_of(first[0]) == rows_of(second[0]) == [1, 0, 2, 4]


@pytest.mark.parametrize("assign", [False, True])
def test_id_lookup_on_the_meta_device(torch_backend, trained, assign):
    with torch.device("meta"):
        built = new_model()
    for model in built.float(), new_model().to("meta"):
        if not assign:
            model.to_empty(device=torch_backend.device)
        model.load_state_dict(trained.to(torch_backend.device).state_dict(), assign=assign)
        assert rows_of(model[0]) == [1, 0, 2, 4] and type(model[0].keys) is torch.Tensor
        assert torch_backend.owns(model[0].keys)


def test_id_lookup_in_from_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Base(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.embedding = torch.nn.Embedding(5, 2)
            self.post_init()

    class Model(Base):
        def __init__(self, config):
            super().__init__(config)
            self.lookup = ks.nn.IdLookup(4)

    Base(transformers.PretrainedConfig()).save_pretrained(tmp_path / "base")
    model = Model.from_pretrained(tmp_path / "base")
    assert model.lookup.train()(torch.tensor([2**62, 0, -7])).tolist() == [0, 1, 2]
    model.save_pretrained(tmp_path / "tuned")
    loaded = Model.from_pretrained(tmp_path / "tuned")
    assert rows_of(loaded.lookup) == [1, 0, 2, 4] and len([*loaded.parameters()]) == 1


def test_an_averaged_model_takes_the_table_by_its_state_dict():
    model = new_model()
    averaged = torch.optim.swa_utils.AveragedModel(model)
    model(torch.tensor([2**62, 0, -7]))
    averaged.update_parameters(model)
    assert rows_of(averaged.module[0]) == [4] * 4
    averaged.module[0].load_state_dict(model[0].state_dict())
    assert rows_of(averaged.module[0]) == [1, 0, 2, 4]
