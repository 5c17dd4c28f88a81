"""JAX's transformations. The families' own tests check the meaning of each call, on the JAX backends too."""

import copy
import dataclasses
import functools
import pickle

import numpy as np
import pytest

import keysift as ks
from tests import processes
from tests.backends import NumpyBackend, assert_same_bits
from tests.integration.calls import CONTAINERS, FUNCTIONS, assert_same_trees, batch, new_container

jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture(params=[True, False], ids=["x64", "x32"])
def any_width(request, jax_backend):
    with jax.enable_x64(request.param):
        yield jax_backend


def assert_as_numpy(backend, result, expected):
    """The same bits, but for indices, which are in JAX's default integer."""
    assert jax.tree.structure(result) == jax.tree.structure(expected)
    for leaf, wanted in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        wanted = np.asarray(wanted)
        assert_same_bits(backend.numpy(leaf), wanted.astype(jax.dtypes.canonicalize_dtype(wanted.dtype)))


def stacked(results):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_under_jit_vmap_and_scan(any_width, rng, name):
    function, make = FUNCTIONS[name]
    batches = [[np.asarray(array) for array in make(rng, 200)] for _ in range(3)]
    expected, inputs = [function(*arrays) for arrays in batches], jax.tree.map(any_width.array, stacked(batches))
    for call in (function, jax.jit(function)):
        assert_as_numpy(any_width, call(*map(any_width.array, batches[0])), expected[0])
    assert_as_numpy(any_width, jax.vmap(function)(*inputs), stacked(expected))
    assert_as_numpy(any_width, jax.lax.scan(lambda _, x: (None, function(*x)), None, inputs)[1], stacked(expected))


def test_gradients(any_width):
    def loss(x):
        best = ks.segment_topk(jnp.array([0, 1, 4]), x, 2)
        keys, values = ks.merge_by_key(x[:2], {"v": 10 * x[:2]}, x[2:], {"v": 100 * x[2:]})
        return jnp.where(best.valid, best.values, 0).sum() + keys[1] + values["v"][3] + ks.topk(x, 1).values[0] ** 2

    x = jnp.array([1.0, 5.0, 2.0, 3.0])
    for gradient in (jax.grad(loss), jax.jit(jax.grad(loss)), jax.jacfwd(loss)):
        assert gradient(x).tolist() == [1, 21, 1, 1]
    assert jax.vmap(jax.grad(loss))(jnp.stack([x, x])).tolist() == [[1, 21, 1, 1]] * 2


def test_prng_keys_are_seeds(any_width):
    probs, keys = jnp.ones((6, 1000)), jax.random.split(jax.random.key(0), 6)
    draw = jax.jit(lambda probs, key: ks.sample(probs, seed=key))
    tokens = draw(probs, keys)
    assert len(set(tokens.tolist())) > 3
    assert [int(draw(probs[:1], keys[row : row + 1])[0]) for row in range(6)] == tokens.tolist()
    assert draw(probs, jax.random.PRNGKey(4)).tolist() == draw(probs, jax.random.key(4)).tolist()
    assert len(set(jax.vmap(draw)(probs, keys).tolist())) > 3
    with pytest.raises(ValueError, match="seed is required"):
        ks.sample(probs)


def test_64_bits_without_x64_is_an_error(jax_backend):
    with jax.enable_x64(False):
        with pytest.raises(TypeError, match="jax_enable_x64"):
            ks.merge(jnp.arange(2), np.array([2**40]))
        with pytest.raises(TypeError, match="jax_enable_x64"):
            ks.merge(jnp.arange(2), jnp.arange(2, dtype=jnp.uint32))
        with pytest.raises(TypeError, match="jax_enable_x64"):
            ks.jax.Indexer(4, key_dtype="int64")
        with pytest.raises(ValueError, match="1099511627776"):
            ks.merge(jnp.arange(2), [2**40])


def test_registered_pytrees_keep_their_static_fields(jax_backend):
    @jax.tree_util.register_pytree_node_class
    class Box:
        def __init__(self, content, label):
            self.content, self.label = content, label

        def tree_flatten(self):
            return (self.content,), self.label

        @classmethod
        def tree_unflatten(cls, label, children):
            return cls(*children, label)

    a, b = jnp.array([1, 4]), jnp.array([2])
    merged = jax.jit(ks.merge_by_key)(a, Box(10 * a, "kept"), b, Box(10 * b, "kept"))[1]
    assert (merged.content.tolist(), merged.label) == ([10, 20, 40], "kept")


def test_subnormal_sums_are_not_flushed(jax_backend):
    m = ks.jax.HashMap(2, key_dtype="int32", value_dtype="float64")
    assert m.insert([1, 1], np.array([5e-324, 5e-324]), reduce="sum").get([1]).tolist() == [1e-323]


class Threaded:
    """An immutable container behind the mutable interface, so that the same steps drive both."""

    def __init__(self, container):
        self.container = container

    def __getattr__(self, name):
        member = getattr(self.container, name)
        is_write = name in ("insert", "erase", "push", "pop", "halve_uses")
        return functools.partial(self.write, member) if is_write else member

    def write(self, method, *arguments, **keywords):
        result = method(*arguments, **keywords)
        self.container, *rest = result if isinstance(result, tuple) else (result, None)
        return rest[0] if len(rest) == 1 else tuple(rest)


def immutable(name, capacity=300):
    return getattr(ks.jax, name)(capacity, **CONTAINERS[name][1])


def functional_step(name):
    def step(container, inputs):
        threaded = Threaded(container)
        result = CONTAINERS[name][0](threaded, *inputs)
        return threaded.container, result

    return step


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers_in_a_scan_equal_the_mutable_ones(any_width, rng, name):
    batches, twin = [batch(rng, 150) for _ in range(6)], new_container(name, NumpyBackend("numpy"))
    expected = [CONTAINERS[name][0](twin, *inputs) for inputs in batches]
    last, results = jax.lax.scan(functional_step(name), immutable(name), stacked(batches))
    assert_as_numpy(any_width, results, stacked(expected))
    assert len(last) == len(twin) and bool(last.overflowed) and len(last.clear()) == 0


@pytest.mark.parametrize("name", CONTAINERS)
def test_the_old_value_stays_valid_unless_donated(any_width, rng, name):
    step, inputs, old = functional_step(name), jax.tree.map(any_width.array, batch(rng, 99)), immutable(name)
    changed, result = step(old, inputs)
    assert len(old) == 0 < len(changed)
    assert_same_trees(any_width, jax.jit(step)(old, inputs)[1], result)
    addresses = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(old)]
    reused, again = jax.jit(step, donate_argnums=0)(old, inputs)
    assert_same_trees(any_width, again, result)
    assert [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(reused)] == addresses


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_loop_copies_no_state_and_tables_share_a_trace(jax_backend, rng, name):
    assert jax.tree.structure(immutable(name)) == jax.tree.structure(immutable(name))
    container, inputs = immutable(name, 1_000_000), stacked([batch(rng, 50) for _ in range(2)])
    loop = jax.jit(lambda c: jax.lax.scan(functional_step(name), c, inputs), donate_argnums=0)
    assert loop.lower(container).compile().memory_analysis().temp_size_in_bytes < container.nbytes / 4


@pytest.mark.parametrize("name", CONTAINERS)
def test_immutable_containers_are_saved_and_moved(any_width, rng, tmp_path, name):
    step, inputs = functional_step(name), [batch(rng, 200) for _ in range(2)]
    container = step(immutable(name), inputs[0])[0]
    ks.save(container, tmp_path / "saved")
    for twin in (ks.load(tmp_path / "saved", device=any_width.device), container.to("cpu").to(any_width.device)):
        assert jax.tree.structure(twin) == jax.tree.structure(container)
        assert_same_trees(any_width, step(twin, inputs[1])[1], step(container, inputs[1])[1])


def test_mutable_containers_refuse_tracers(jax_backend):
    ix = ks.Indexer()
    for _ in range(2):
        with pytest.raises(TypeError, match=r"keysift\.jax\.Indexer"):
            jax.jit(ix.insert)(jnp.arange(3))
        ix.insert(jnp.array([5, 6]))
    assert jax.jit(lambda x: x + ix.insert([7]))(10).tolist() == [12]
    assert ix.keys().tolist() == [5, 6, 7]


def test_jax_needs_no_pytorch_and_exits_with_work_queued():
    code = """
        import sys
        sys.modules["torch"] = None
        import jax, keysift as ks
        print(ks.topk(jax.numpy.arange(4.0), 1).indices)
        x = jax.jit(lambda x: jax.lax.fori_loop(0, 3000, lambda _, x: ks.topk(x, 4).values, x))(jax.numpy.arange(4.0))
        """
    assert processes.run(code) == "[3]"


def test_an_untyped_key_is_not_two_rows_of_seeds(jax_backend):
    probs = jnp.ones((2, 1000))
    for number in range(3):
        untyped, typed = (ks.sample(probs, seed=make(number)) for make in (jax.random.PRNGKey, jax.random.key))
        assert untyped.tolist() == typed.tolist()


def test_a_batch_of_containers_is_used_under_vmap_alone(jax_backend):
    m = ks.jax.HashMap(4, key_dtype="int32", value_dtype="float32")
    keys = jnp.array([[1], [3]], jnp.int32)
    maps = jax.vmap(lambda keys: m.insert(keys, 7.0))(keys)
    assert jax.vmap(lambda m: m.contains([1, 3]))(maps).tolist() == [[True, False], [False, True]]
    with pytest.raises(ValueError, match="batched"):
        maps.get([1])
    assert "batched" in repr(maps) and jax.device_get(m.insert([2], 5.0)).get([2]).tolist() == [5]


@pytest.mark.parametrize(("narrow", "wide"), [("float32", "float64"), ("bfloat16", "float32"), ("bfloat16", "float64")])
def test_widening_keeps_subnormals(jax_backend, narrow, wide):
    a, b = np.array([-1e-39, -0.0, 1e-39, 2], narrow), np.zeros(1, wide)
    assert_as_numpy(jax_backend, ks.merge(jax_backend.array(a), jax_backend.array(b)), ks.merge(a, b))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Node:
    state: object


def test_copies_of_a_queue_have_its_structure(jax_backend):
    q = ks.jax.PriorityQueue(4, key_dtype="int32", value_like=Node(0)).push([2], Node([20]))
    for twin in (copy.deepcopy(q), pickle.loads(pickle.dumps(q))):
        assert jax.lax.cond(False, lambda: q, lambda twin=twin: twin).peek(1).values.state.tolist() == [20]
