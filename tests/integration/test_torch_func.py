"""Under `torch.func`, functions and reads give what a loop over the elements gives."""

import pytest

import keysift as ks
from keysift.backends import trees
from tests.integration.calls import FUNCTIONS, assert_same_trees, batch, floats, new_container

torch = pytest.importorskip("torch")


def stacked(results):
    leaves, structures = zip(*map(trees.flatten, results), strict=True)
    return trees.unflatten(structures[0], [torch.stack(column) for column in zip(*leaves, strict=True)])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_vmap_of_functions(torch_backend, rng, name):
    function, make = FUNCTIONS[name]
    elements = [[torch_backend.array(array) for array in make(rng, 203)] for _ in range(3)]
    inputs, expected = stacked(elements), stacked([function(*arrays) for arrays in elements])
    assert_same_trees(torch_backend, torch.vmap(function)(*inputs), expected)
    twice = torch.vmap(torch.vmap(function), -1)(*[torch.stack([each, each], -1) for each in inputs])
    assert_same_trees(torch_backend, twice, stacked([expected, expected]))
    assert_same_trees(torch_backend, torch.func.functionalize(function)(*elements[0]), function(*elements[0]))
    if len(inputs) > 1:
        first = torch.stack([elements[0][0]] * 2, -1)[..., 0]
        shared = torch.vmap(lambda *rest: function(first, *rest))(*inputs[1:])
        assert_same_trees(torch_backend, shared, stacked([function(first, *rest) for _, *rest in elements]))


def test_vmap_of_reads(torch_backend, rng):
    keys, values, _ = map(torch_backend.array, batch(rng, 60))
    m, ix, q = (new_container(name, torch_backend) for name in ("HashMap", "Indexer", "PriorityQueue"))
    m.insert(keys, values), ix.insert(keys), q.push(values, {"id": keys})

    def reads(keys):
        by_key = m.find(keys), m.get(keys, default=keys[0].float()), m.contains(keys), ix.lookup(keys)
        return by_key, ix.decode(keys), ix.index_select(values, keys, default=0.5), q.peek(2).keys + m.size

    asked = torch_backend.array(rng.integers(0, 180, (4, 9)), "int32")
    assert_same_trees(torch_backend, torch.vmap(reads)(asked), stacked([reads(row) for row in asked]))


def test_vmap_of_calls_that_read_bits(torch_backend):
    ix = ks.Indexer()
    ix.insert(torch_backend.array([7, 2**32 - 1], "uint32"))

    def call(keys):
        return ix.decode(ix.lookup(keys)), ks.filter_probs(keys.double(), 1)

    keys = torch_backend.array([[7, -1, 2**32 - 1], [2**40, 7, 3]])
    assert_same_trees(torch_backend, torch.vmap(call)(keys), stacked([call(row) for row in keys]))


def loss(x):
    best = ks.segment_topk(torch.tensor([0.0, 1.0, 4.0]), x, 2)
    keys, values = ks.merge_by_key(x[:2], {"v": 10 * x[:2]}, x[2:], {"v": 100 * x[2:]})
    return torch.where(best.valid, best.values, 0).sum() + keys[1] + values["v"][3] + ks.topk(x, 1).values[0] ** 2


def test_gradients(torch_backend):
    x, expected = torch_backend.array([1.0, 5.0, 2.0, 3.0], "float32"), [1, 21, 1, 1]
    for gradient in torch.func.grad, torch.func.jacfwd, torch.func.jacrev:
        assert gradient(loss)(x).tolist() == expected
    both = torch.stack([x, x]).requires_grad_()
    assert torch.vmap(torch.func.grad(loss))(both).tolist() == [expected] * 2
    assert torch.autograd.grad(torch.vmap(loss)(both).sum(), both)[0].tolist() == [expected] * 2
    with pytest.raises(ValueError, match="must never decrease"):
        torch.func.grad(lambda x: ks.segment_topk(torch.tensor([2, 1]), x, 1).values.sum())(x)


def test_a_compiled_vmap_keeps_its_gradients(torch_backend):
    def best(x):
        return ks.segment_topk(torch.tensor([0, 1, 3]), x, 1).values.sum() + ks.topk(x, 1).values[0]

    x = torch_backend.array([[1.0, 5.0, 2.0], [4.0, 0.0, 3.0]]).requires_grad_()
    sums = torch.compile(torch.vmap(best), fullgraph=True, backend="aot_eager")(x)
    assert sums.tolist() == [11, 11] and torch.autograd.grad(sums.sum(), x)[0].tolist() == [[1, 2, 0], [2, 0, 1]]


def test_draws_follow_the_randomness_of_vmap(torch_backend, rng):
    probs = torch_backend.array([[1.0] * 1000] * 8)
    assert len(set(torch.vmap(ks.sample, randomness="different")(probs).tolist())) > 4
    assert len(set(torch.vmap(ks.sample, randomness="same")(probs).tolist())) == 1
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(ks.sample)(probs)
    strided, seeds = torch_backend.array(floats(rng, 3, 90))[:, :50], torch_backend.array(range(4))
    by_loop = torch.stack([ks.sample_logits(strided, seed=seed) for seed in seeds])
    assert torch.vmap(lambda seed: ks.sample_logits(strided, seed=seed))(seeds).tolist() == by_loop.tolist()


@pytest.mark.parametrize("grow", [False, True])
def test_writes_are_made_under_grad_and_refused_under_vmap(torch_backend, grow):
    ix, q = ks.Indexer(2 if grow else 99, grow=grow), ks.PriorityQueue(2 if grow else 99, grow=grow)

    def step(weights, keys):
        q.push(weights)
        return weights[ix.insert(keys)].sum() + len(ks.unique(keys))

    weights, keys = torch_backend.array([1.0] * 50), torch_backend.array(range(40))
    for _ in range(2):
        assert torch.func.grad(step)(weights, keys).tolist() == [1] * 40 + [0] * 10
    for write in ix.insert, lambda keys: q.push(keys.double()), ks.unique:
        with pytest.raises(TypeError, match=r"vmap|traced"):
            torch.vmap(write)(keys[None] + 100)
    assert ix.keys().tolist() == list(range(40)) and q.pop(2).keys.tolist() == [1, 1]
