"""Keys that are equal as numbers are one key, and no others are."""

import numpy as np
import pytest

import keysift as ks


@pytest.mark.parametrize(("dtype", "held"), [("float32", 2**24), ("bfloat16", -256), ("float16", 2048)])
def test_weakly_typed_integers_are_not_rounded(dtype, held):
    jax = pytest.importorskip("jax")
    rounded, empty = held + int(np.sign(held)), ks.jax.Indexer(4, key_dtype=dtype)
    insert, lookup = jax.jit(ks.jax.Indexer.insert), jax.jit(ks.jax.Indexer.lookup)
    ix = insert(empty, held)[0].insert(jax.numpy.asarray(0))[0].insert(np.inf)[0]
    assert [int(lookup(ix, key)) for key in (held, rounded, 0, 2**20)] == [0, -1, 1, -1]
    with pytest.raises(ValueError, match="would round"):
        ix.insert(jax.numpy.asarray(rounded))
    with pytest.raises((ValueError, RuntimeError), match="would round"):
        jax.block_until_ready(insert(ix, rounded))


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_every_true_byte_is_one_key(library):
    module = pytest.importorskip(library)
    flags = module.asarray(np.array([2, 0, 1, 255], np.uint8).view(bool))
    ix = ks.Indexer()
    assert ix.insert(flags).tolist() == ix.lookup(flags).tolist() == [0, 1, 0, 0]
    assert ks.unique(flags).tolist() == [True, False]
