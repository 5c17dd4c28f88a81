"""The public sampling calls."""

from __future__ import annotations

from typing import Any, TypeAlias, TypedDict, overload

from typing_extensions import Unpack

from keysift.core.typing import A, Floats, Integers, Like, Logprobs
from keysift.sampling.ops import FILTER, FILTERED_LOGPROBS, RAW_LOGPROBS, TOKENS, run

_K: TypeAlias = Integers | None
_P: TypeAlias = Floats | None


def sample(
    probs: Like[A],
    top_k: Integers | None = 0,
    top_p: Floats | None = 1.0,
    *,
    min_p: Floats | None = 0.0,
    seed: Integers | None = None,
    offset: Integers = 0,
    generator: Any = None,
    default: int = -1,
) -> A:
    """Draw one token from each row of `probs`, `[..., vocab]`, in proportion to its probability.

    Rows need not sum to 1. Tokens are ranked by value and then by lower index, and filtered by `top_k`, `top_p` and
    `min_p`, in that order. Each of those, `seed` and `offset` is a scalar or has the shape `[...]`, and `None`
    switches a filter off. The same seed and offset give the same token on every device; without a seed, the draw comes
    from `generator` or the library's default one. NaN and negative entries weigh nothing, and a row with no weight
    gives `default`.

    It does not wait for the GPU.

    >>> import keysift as ks
    >>> ks.sample([[0.1, 0.7, 0.2], [0.0, 0.0, 0.0]], top_p=0.5, seed=0)
    array([ 1, -1])
    """
    return run("probs", TOKENS, probs, top_k, top_p, 1.0, min_p, seed, offset, generator, default)[0]


class _Keywords(TypedDict, total=False):
    """The overloads of `sample_logits` share these keywords."""

    temperature: Floats | None
    min_p: Floats | None
    seed: Integers | None
    offset: Integers
    generator: Any
    default: int


@overload
def sample_logits(
    logits: Like[A], top_k: _K = 0, top_p: _P = 1.0, *, logprobs: None = None, **kw: Unpack[_Keywords]
) -> A: ...
@overload
def sample_logits(
    logits: Like[A], top_k: _K = 0, top_p: _P = 1.0, *, logprobs: Logprobs, **kw: Unpack[_Keywords]
) -> tuple[A, A]: ...
def sample_logits(
    logits: Like[A],
    top_k: Integers | None = 0,
    top_p: Floats | None = 1.0,
    *,
    temperature: Floats | None = 1.0,
    min_p: Floats | None = 0.0,
    seed: Integers | None = None,
    offset: Integers = 0,
    generator: Any = None,
    default: int = -1,
    logprobs: Logprobs | None = None,
) -> Any:
    """Draw as `sample` does, from `softmax(logits / temperature)`, which is never written out.

    A temperature of 0 or less picks the best token. With `logprobs`, the result is `(tokens, logprobs)`: `"raw"` is
    the token's `log_softmax` before temperature and filters, `"filtered"` after them.

    It does not wait for the GPU.

    >>> import keysift as ks
    >>> ks.sample_logits([[0.0, 9.0, 0.0], [4.0, 0.0, 1.0]], top_k=[50, 0], temperature=[0.7, 0.0], seed=[11, 12])
    array([1, 0])
    """
    if logprobs is None:
        return run("logits", TOKENS, logits, top_k, top_p, temperature, min_p, seed, offset, generator, default)[0]
    if not isinstance(logprobs, str) or logprobs not in ("raw", "filtered"):
        raise ValueError(f'logprobs must be None, "raw" or "filtered", got {logprobs!r}')
    job = RAW_LOGPROBS if logprobs == "raw" else FILTERED_LOGPROBS
    return tuple(run("logits", job, logits, top_k, top_p, temperature, min_p, seed, offset, generator, default))


def filter_probs(
    probs: Like[A], top_k: Integers | None = 0, top_p: Floats | None = 1.0, *, min_p: Floats | None = 0.0
) -> A:
    """Return the distribution that `sample` draws from, in float32: kept tokens sum to 1, and the others are 0.

    It does not wait for the GPU.

    >>> import keysift as ks
    >>> ks.filter_probs([1.0, 3.0, 1.0, 0.5], top_k=2)
    array([0.25, 0.75, 0.  , 0.  ], dtype=float32)
    """
    return run("probs", FILTER, probs, top_k, top_p, 1.0, min_p)[1]


def filter_logits(
    logits: Like[A],
    top_k: Integers | None = 0,
    top_p: Floats | None = 1.0,
    *,
    temperature: Floats | None = 1.0,
    min_p: Floats | None = 0.0,
) -> A:
    """Return `logits / temperature` in float32, with `-inf` for each token that `sample_logits` would drop.

    A temperature of 0 or less keeps the best token, unscaled.

    It does not wait for the GPU.

    >>> import keysift as ks
    >>> ks.filter_logits([1.0, 3.0, 1.0, 0.5], top_k=2, temperature=0.5)
    array([  2.,   6., -inf, -inf], dtype=float32)
    """
    return run("logits", FILTER, logits, top_k, top_p, temperature, min_p)[1]
