"""Makes sure that a tensor is plain memory before its address goes to a kernel."""

from __future__ import annotations

from typing import Any

import torch

from keysift.backends.base import EMPTY_ADDRESS
from keysift.backends.torch import hooks

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_ESCAPED = "a `torch.func` transform's wrapper, outside its transform; return it from the transformed function"
is_transforming = hooks.transform_test()
_REMEDIES = {
    "DTensor": "`.full_tensor()` for the whole or `.to_local()` for this rank's part",
    "MaskedTensor": "`.to_tensor(fill)`, and `.get_mask()` as `mask=` where the call has one",
    "FakeTensor": "a real tensor: a fake one has no data",
    "FunctionalTensor": "a real tensor: this one is being traced",
    "UninitializedTensorMixin": "it after the lazy module's first call",
}
"""These subclasses stand for no one plain tensor. They are listed by name, so that none is imported."""


def as_plain(tensor: Any, name: str) -> Any:
    """Returns a dense `torch.Tensor` with the same values, layout and gradient, and with memory behind every element.

    It may still be strided, or lazily negated or conjugated. Under a transform, it may be the transform's wrapper.
    """
    if hooks.is_transformed(tensor):
        if not is_transforming():
            raise TypeError(f"{name} is {_ESCAPED}")
        return tensor
    for kind in type(tensor).__mro__:
        if remedy := _REMEDIES.get(kind.__name__):
            raise TypeError(f"{name} must be a plain tensor, got a {type(tensor).__name__}; pass {remedy}")
    if tensor.is_nested:
        raise TypeError(
            f"{name} must be a plain dense tensor, got a nested one; pass `.values()` of a jagged tensor (its "
            "`.offsets()` are a `row_ptr`), or `.to_padded_tensor(fill)`"
        )
    if tensor.layout is not torch.strided or tensor.is_quantized:
        form, method = ("quantized", "dequantize") if tensor.is_quantized else (tensor.layout, "to_dense")
        raise TypeError(f"{name} must be a plain dense tensor, got a {form} one; pass `.{method}()`")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or hooks.is_lazy_zeros(tensor):
        return _copied_out(tensor, name)
    if type(tensor) is not torch.Tensor:
        tensor = tensor.as_subclass(torch.Tensor)
    last = tensor.storage_offset() + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    if tensor.numel() and tensor.untyped_storage().nbytes() < (last + 1) * tensor.itemsize:
        raise TypeError(
            f"{name} has lost its memory: its storage was freed or shrunk, as FSDP does to parameters between uses; "
            "pass it while it holds its data"
        )
    return tensor


def _copied_out(tensor: Any, name: str) -> Any:
    """Only a wrapper knows what it stands for, and it tells when it is copied. A pending collective waits then."""
    try:
        plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, AssertionError) as error:
        raise _opaque(tensor, name) from error
    if type(plain) is not torch.Tensor:
        raise _opaque(tensor, name)
    return plain


def _opaque(tensor: Any, name: str) -> TypeError:
    return TypeError(
        f"{name} is a {type(tensor).__name__}, which does not copy into a plain tensor; "
        "pass the `torch.Tensor` that it stands for"
    )


def address_of(tensor: Any) -> int:
    """Returns the address for a launcher, which is never 0.

    Arguments were checked before, but a fake mode also wraps the tensors that a call itself makes.
    """
    try:
        address: int = tensor.data_ptr() if type(tensor) in PLAIN_TYPES else 0
    except RuntimeError:
        address = 0
    if address:
        return address
    if type(tensor) not in PLAIN_TYPES:
        raise TypeError(f"this call needs real tensors, and cannot run on a {type(tensor).__name__} or under its mode")
    if tensor.numel():
        raise TypeError(f"this call got {_ESCAPED}")
    return EMPTY_ADDRESS
