"""The handler that XLA calls."""

import pytest

import keysift as ks

jax = pytest.importorskip("jax")


def test_a_workspace_that_is_too_small_is_refused(monkeypatch):
    """On the CPU, XLA's workspace has no bytes, as it has on a GPU when the call was traced for the CPU."""
    from keysift.arrays import xla

    addresses = xla.Call.addresses

    def addresses_with_workspace(call, frame):
        call.require_workspace(frame, 0)
        call.require_workspace(frame, 256)
        return addresses(call, frame)

    monkeypatch.setattr(xla.Call, "addresses", addresses_with_workspace)
    with jax.default_device("cpu"), pytest.raises(Exception, match=r"with 0 bytes .* needs 256.*default_device"):
        ks.topk(jax.numpy.arange(4.0), 1).values.block_until_ready()
