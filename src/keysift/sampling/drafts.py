"""The check of speculative decoding."""

from __future__ import annotations

from typing import Any, Generic, NamedTuple

import numpy as np

from keysift.backends import Array, Backend, backend_of, wants_check
from keysift.core.dtypes import FLOAT64
from keysift.core.typing import A, A_co, Floats, Integers, Like, TopPOver
from keysift.sampling import rounding
from keysift.sampling.dispatch import run
from keysift.sampling.options import TOKENS
from keysift.sampling.stage import Bias, Penalties, Stage, indices


class Verified(NamedTuple, Generic[A_co]):
    """Holds each request's accepted drafts, one more token and then -1, and the number of those tokens."""

    tokens: A_co
    lengths: A_co


def verify_drafts(
    logits: Like[A],
    drafts: Like[Any],
    top_k: Integers | None = 0,
    top_p: Floats | None = 1.0,
    *,
    draft_probs: Like[Any] | None = None,
    draft_logits: Like[Any] | None = None,
    row_ptr: Like[Any] | None = None,
    temperature: Floats | None = 1.0,
    min_p: Floats | None = 0.0,
    seed: Integers | None = None,
    offset: Integers = 0,
    generator: Any = None,
    check: bool | None = None,
    top_p_over: TopPOver = "top_k",
    allowed: Like[Any] | None = None,
    allowed_rows: Integers | None = None,
    bias: Bias | None = None,
    penalties: Penalties | None = None,
    slots: Integers | None = None,
) -> Verified[A]:
    """Accept as many of each request's `drafts`, `[b, n]`, as keeps the text's distribution, and draw one more token.

    `logits` is `[b, n + 1, vocab]`, or `[rows, vocab]`, of which request `i` owns `row_ptr[i]:row_ptr[i + 1]`. A chain
    ends at its first id outside the vocabulary. The other arguments are those of `sample_logits`, for each request, but
    `allowed` goes by row of `logits`. Position `j` draws at `offset + j`, and its penalties count the drafts before it.

    Without `draft_probs` or `draft_logits`, `[b, n, vocab]`, a draft is accepted if the plain draw equals it. With
    them, it is accepted with probability `min(1, p / q)`, and else replaced by a draw from `max(p - q, 0)`.

    It does not wait for the GPU, unless `check=True`.

    >>> import keysift as ks
    >>> ks.verify_drafts([[[0.0, 9.0], [9.0, 0.0], [0.0, 9.0]]], [[1, 1]], temperature=0, seed=0)
    Verified(tokens=array([[ 1,  0, -1]]), lengths=array([2]))
    """
    if draft_probs is not None and draft_logits is not None:
        raise ValueError("draft_probs and draft_logits were both given; pass one of them")
    backend = backend_of(logits, "logits")
    kind, drafted = ("probs", draft_probs) if draft_logits is None else ("logits", draft_logits)
    bounds = None if row_ptr is None else indices(backend, row_ptr, "row_ptr")
    if bounds is not None and wants_check(check, row_ptr, "row_ptr"):
        source = backend_of(row_ptr, "row_ptr")
        _check_row_ptr(source.to_numpy(source.asarray(row_ptr, "row_ptr")).ravel(), logits)
    stage = Stage(
        allowed, allowed_rows, bias, penalties, slots, indices(backend, drafts, "drafts"), bounds,
        None if drafted is None else _distributions(backend, drafted, kind),
    )  # fmt: skip
    outputs = run(
        "logits", TOKENS, logits, top_k, top_p, temperature, min_p, top_p_over, stage, seed, offset, generator,
        draft_name=kind,
    )  # fmt: skip
    return Verified(outputs[0], outputs[-1])


def _distributions(backend: Backend, values: Any, kind: str) -> tuple[Array, int]:
    name = f"draft_{kind}"
    if isinstance(values, (list, tuple)):
        values = backend.asarray(values, name, FLOAT64)
    values, stride = backend.as_rows(values, name)
    if backend.dtype(values) is FLOAT64:
        return backend.as_rows(rounding.round_rows(backend, backend.detach(values), kind), name)
    return values, stride


def _check_row_ptr(bounds: Array, logits: Any) -> None:
    for at in np.flatnonzero(bounds[1:] < bounds[:-1])[:1]:
        raise ValueError(f"row_ptr must never decrease, got row_ptr[{at}] = {bounds[at]} and then {bounds[at + 1]}")
    if bounds.size and (bounds[0] < 0 or bounds[-1] > len(logits)):
        raise ValueError(
            f"row_ptr must stay between 0 and len(logits) = {len(logits)}, got {bounds[0]} to {bounds[-1]}"
        )
