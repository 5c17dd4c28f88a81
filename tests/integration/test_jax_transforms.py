"""Sharding, exporting and restoring: the right result, or an error that names the cause."""

import ctypes
import re
import sys

import numpy as np
import pytest

import keysift as ks
from tests import processes
from tests.backends import NumpyBackend
from tests.integration.calls import CONTAINERS, FUNCTIONS, batch, new_container
from tests.integration.test_jax import assert_as_numpy, functional_step, immutable, jax, jnp, stacked

P = jax.P


@pytest.fixture
def mesh(jax_backend):
    """Four host devices, or all the GPUs."""
    return jax.sharding.Mesh(np.array(jax.devices(jax_backend.device.platform)[:4]), ("d",))


def on_each_device(mesh, function):
    """Maps over the first axis, and asserts that JAX knows each result to differ between devices."""

    def shard(*arguments):
        results = function(*jax.tree.map(lambda array: array[0], arguments))
        assert all(jax.typeof(leaf).manual_axis_type.varying == {"d"} for leaf in jax.tree.leaves(results))
        return jax.tree.map(lambda array: array[None], results)

    sharded = jax.jit(jax.shard_map(shard, mesh=mesh, in_specs=P("d"), out_specs=P("d")))
    return lambda *arguments: jax.device_put(sharded(*arguments), mesh.devices[0])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_under_shard_map(jax_backend, mesh, rng, name):
    function, make = FUNCTIONS[name]
    batches = [[np.asarray(array) for array in make(rng, 200)] for _ in range(mesh.size)]
    result = on_each_device(mesh, function)(*stacked(batches))
    assert_as_numpy(jax_backend, result, stacked([function(*arrays) for arrays in batches]))


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers_under_shard_map(jax_backend, mesh, rng, name):
    def run(*steps):
        start = jax.lax.pcast(immutable(name), "d", to="varying")
        return jax.lax.scan(functional_step(name), start, steps)[1]

    batches, expected = [[batch(rng, 150) for _ in range(2)] for _ in range(mesh.size)], []
    for steps in batches:
        twin = new_container(name, NumpyBackend("numpy"))
        expected.append(stacked([CONTAINERS[name][0](twin, *inputs) for inputs in steps]))
    assert_as_numpy(jax_backend, on_each_device(mesh, run)(*stacked(map(stacked, batches))), stacked(expected))


def test_gradients_of_replicated_weights_add_up_over_devices(mesh):
    def loss(w, x):
        ix = ks.jax.Indexer(4, key_dtype="int32").insert(x[0].astype(np.int32))[0]
        return (
            w[ks.topk(x, 1).indices].sum()
            + 10 * ks.segment_topk([0, 2], w * (1 + x[0]), 1).values.sum()
            + 100 * ks.merge_by_key(x[0, :1], w[:1], jnp.full(1, 0.5), w[3:])[1][0]
            + 1000 * ix.index_select(w, [0], default=0.0).sum()
        )

    w, x = jnp.array([1.0, 1.5, 3.0, 4.0]), np.eye(4)[: mesh.size]
    sharded = jax.shard_map(
        lambda w, x: jax.lax.psum(loss(w, x), "d"), mesh=mesh, in_specs=(P(), P("d")), out_specs=P()
    )
    by_device = np.array([[21, 1000, 0, 100], [1100, 21, 0, 0], [1100, 10, 1, 0], [1100, 10, 0, 1]])
    assert jax.jit(jax.grad(sharded))(w, x).tolist() == by_device[: mesh.size].sum(0).tolist()


def test_shard_map_without_jit(mesh):
    def loss(w, x):
        return jax.lax.psum(w[ks.segment_topk([0, 4], x[0], 1).indices].sum(), "d")

    sharded = jax.shard_map(loss, mesh=mesh, in_specs=(P(), P("d")), out_specs=P())
    x = np.eye(4)[: mesh.size]
    assert jax.grad(sharded)(jnp.ones(4), x).tolist() == x.sum(0).tolist()


def test_a_replicated_container_stays_replicated_when_shards_read_it(jax_backend, mesh):
    m = ks.jax.HashMap(8, key_dtype="int32", value_dtype="int32").insert([0, 1, 2, 3], [5, 6, 7, 8])
    m, keys = jax.device_put(m, jax.NamedSharding(mesh, P())), np.arange(mesh.size, dtype=np.int32)

    def step(given, keys):
        assert "capacity=8" in repr(m)
        return given.get(keys), jax.tree.map(lambda leaf: leaf, m).get(keys), given.insert([9], [1]).size

    specs = {"in_specs": (P(), P("d")), "out_specs": (P("d"), P("d"), P())}
    passed, closed_over, size = jax.jit(jax.shard_map(step, mesh=mesh, **specs))(m, keys)
    assert passed.tolist() == closed_over.tolist() == (keys + 5).tolist() and size == 5


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_jit_gathers_sharded_arrays(mesh, kind):
    mesh = jax.sharding.Mesh(mesh.devices, ("d",), axis_types=(getattr(jax.sharding.AxisType, kind),))
    scores = jax.device_put(np.float32([3, 9, 1, 4, 8, 2, 7, 5]), jax.NamedSharding(mesh, P("d")))
    assert jax.jit(lambda scores: ks.topk(scores, 3).indices)(scores).tolist() == [1, 4, 6]
    ix = ks.jax.Indexer(9, key_dtype="float32").insert([9])[0]
    with jax.set_mesh(mesh):
        assert "size=1" in repr(ix)
        assert jax.jit(lambda ix, keys: ix.lookup(keys))(jax.device_put(ix, P()), scores).tolist()[:2] == [-1, 0]
        ids = jax.jit(lambda keys: ks.jax.Indexer(9, key_dtype="float32").clear().insert(keys)[1])(scores)
        assert ids.tolist() == list(range(8))
        pairs = jax.vmap(lambda pair: pair[ks.topk(pair, 1).indices] + ks.segment_topk([0, 2], pair, 1).values[0])
        assert jax.jit(pairs)(scores.reshape(4, 2)).ravel().tolist() == [18, 8, 16, 14]


def best(scores):
    return ks.topk(scores, 1).indices


def test_export_is_refused_unless_forced(jax_backend):
    scores, waiver = jnp.arange(4.0), [jax.export.DisabledSafetyCheck.custom_call("keysift")]
    with pytest.raises(ValueError, match=r"`jax\.export` cannot hold keysift's calls"):
        jax.export.export(jax.jit(best))(scores)
    with pytest.raises(ValueError, match="keysift's calls"):
        rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), np.float32)
        jax.export.export(jax.jit(best), disabled_checks=waiver)(rows)
    assert jax.export.export(jax.jit(best), disabled_checks=waiver)(scores).call(scores).tolist() == [3]


def test_a_program_from_another_process_says_so(jax_backend, monkeypatch):
    from keysift.backends.jax import xla

    program = jax.jit(best).lower(scores := jnp.arange(37.0)).compile()
    monkeypatch.setattr(xla, "_calls", {})
    with pytest.raises(Exception, match="compiled in another process"):
        program(scores).block_until_ready()


def test_the_persistent_cache_serves_a_function_that_builds_a_table(tmp_path):
    code = """
        import jax, keysift as ks
        hits = []
        jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("/cache_hits")))
        ix, ids = jax.jit(lambda: ks.jax.Indexer(8, key_dtype="int32").insert([7, 3, 7]))()
        print(ids.tolist(), sum(hits), jax.device_get(jax.tree.leaves(ix)[0])[2], sep=";")
        """
    settings = {"JAX_COMPILATION_CACHE_DIR": tmp_path, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    first, second = (processes.run(code, **settings, JAX_PLATFORMS="cpu").split(";") for _ in range(2))
    assert (first[:2], second[:2]) == (["[0, 1, 0]", "0"], ["[0, 1, 0]", "1"])
    assert first[2] != second[2]  # Each process still hashes with a seed of its own.


def twins(name):
    """Two containers whose leaves have the same shapes and dtypes."""
    changed = {"HashMap": "value_dtype"}.get(name, "key_dtype")
    return [getattr(ks.jax, name)(300, **{**CONTAINERS[name][1], changed: dtype}) for dtype in ("uint32", "float32")]


@pytest.mark.parametrize("name", CONTAINERS)
def test_another_containers_leaves_are_refused(jax_backend, rng, name):
    ours, other = immutable(name), twins(name)[0]
    step = jax.jit(functional_step(name))
    written = step(ours, batch(rng, 150))[0]
    with pytest.raises(ValueError, match="other dtypes"):
        jax.tree.unflatten(jax.tree.structure(step(ours, batch(rng, 150))[0]), jax.tree.leaves(other))
    for source in written, jax.jit(lambda c: c.clear())(written), jax.device_get(written), written.to(written.device):
        with pytest.raises(ValueError, match="other dtypes"):
            jax.tree.unflatten(jax.tree.structure(other), jax.tree.leaves(source))
    unstamped = [np.array(leaf) for leaf in jax.tree.leaves(written)]
    unstamped[0][62:64] = 0
    for leaves in jax.tree.leaves(written), unstamped:
        assert len(jax.tree.unflatten(jax.tree.structure(ours), leaves)) == len(written) > 0


def test_compiled_functions_return_containers_without_waiting(jax_backend, monkeypatch):
    from keysift.jax import stamps

    m, looked_at = immutable("HashMap"), []
    monkeypatch.setattr(stamps, "is_foreign", lambda leaf, _: looked_at.append(leaf))
    step = jax.jit(lambda m: m.insert([1], 1.0))
    for function in step, step.lower(m).compile(), jax.jit(step, donate_argnums=0):
        for _ in range(3):  # Later calls take another path through JAX than the first.
            m = jax.block_until_ready(function(m))
    m = m.insert([2], 1.0)
    m = jax.lax.scan(lambda m, _: (m.insert([3], 1.0), None), m, length=2)[0]
    m = jax.lax.while_loop(lambda m: m.size < 4, lambda m: m.insert([4], 1.0), m)
    assert len(m) == 4 and all(
        isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array) for leaf in looked_at
    )


def test_orbax_restores_a_map_into_its_like_alone(jax_backend, tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    ours, other = twins("HashMap")
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", {"map": ours.insert([1], [5])})
        checkpointer.wait_until_finished()
        assert checkpointer.restore(tmp_path / "saved", {"map": ours})["map"].get([1]).tolist() == [5]
        for target in other, jax.eval_shape(lambda: twins("HashMap")[1]):
            with pytest.raises(ValueError, match="other dtypes"):
                checkpointer.restore(tmp_path / "saved", {"map": target})


@pytest.mark.parametrize("name", CONTAINERS)
def test_repr_works_on_shapes_and_inside_a_trace(jax_backend, name):
    container, seen = immutable(name), []
    shapes = jax.eval_shape(lambda given: seen.extend([repr(given), repr(container)]) or given, container)
    assert seen == [repr(shapes), repr(container)] and "capacity=300" in seen[0] and "size=0" in seen[1]
    jax.vmap(lambda x: seen.append(repr(jax.tree.map(lambda leaf: leaf, container))) or x, axis_name="i")(np.ones(2))
    assert seen[2] == seen[1]
    with pytest.raises(TypeError, match="eval_shape"):
        len(shapes)


def test_windows_takes_its_float_mode_from_the_c_runtime(monkeypatch):
    from keysift.backends.jax import xla

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(ctypes, "CDLL", str)
        assert xla._math_library.__wrapped__() == "ucrtbase"


def test_an_xla_that_has_dropped_our_interface_is_refused(monkeypatch):
    from keysift.backends.jax import hooks, xla

    jax.devices("cpu")
    monkeypatch.setattr(hooks, "VERSION", (-1, 4))
    monkeypatch.setattr(xla, "TARGET", "keysift_outdated")
    with pytest.raises(RuntimeError, match=re.escape(f"does not work with jax {jax.__version__} (it refused")):
        xla._register(xla._handle_on_cpu, "cpu")
