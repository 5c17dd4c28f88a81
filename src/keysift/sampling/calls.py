"""The public sampling calls."""

from __future__ import annotations

from typing import Any, Generic, NamedTuple, TypeAlias, TypedDict, overload

from typing_extensions import Unpack

from keysift.backends import as_count
from keysift.core.typing import A, A_co, Floats, Integers, Like, Logprobs, TopPOver
from keysift.sampling.dispatch import run
from keysift.sampling.options import FILTER, FILTERED_LOGPROBS, RAW_LOGPROBS, TOKENS
from keysift.sampling.stage import Bias, Penalties, Stage
from keysift.sampling.tuning import MAX_SORTED_K

_K: TypeAlias = Integers | None
_P: TypeAlias = Floats | None


class Sampled(NamedTuple, Generic[A_co]):
    """Holds the drawn tokens with their logprobs and ranks, and each row's best tokens with their logprobs.

    A rank counts the logits that are at least as large as the drawn token's. The best tokens come in order, and are
    padded with -1 and `-inf`.
    """

    tokens: A_co
    logprobs: A_co
    ranks: A_co
    top_tokens: A_co
    top_logprobs: A_co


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
    top_p_over: TopPOver = "top_k",
) -> A:
    """Draw one token from each row of `probs`, `[..., vocab]`, in proportion to its probability.

    Rows need not sum to 1. Tokens are ranked by value and then by lower index, and filtered by `top_k`, `top_p` and
    `min_p`, in that order. Each of those, `seed` and `offset` is a scalar or has the shape `[...]`, where all but
    `seed` broadcast, and `None` switches a filter off. `top_p_over` says of which mass `top_p` is a share. The same
    seed and offset give the same token on every device; without a seed, the draw comes from `generator` or the
    library's default one. NaN and negative entries weigh nothing, and a row with no weight gives `default`.

    It does not wait for the GPU.

    >>> import keysift as ks
    >>> ks.sample([[0.1, 0.7, 0.2], [0.0, 0.0, 0.0]], top_p=0.5, seed=0)
    array([ 1, -1])
    """
    return run("probs", TOKENS, probs, top_k, top_p, 1.0, min_p, top_p_over, None, seed, offset, generator, default)[0]


class _Keywords(TypedDict, total=False):
    """The overloads of `sample_logits` share these keywords."""

    temperature: Floats | None
    min_p: Floats | None
    seed: Integers | None
    offset: Integers
    generator: Any
    default: int
    top_p_over: TopPOver
    allowed: Like[Any] | None
    allowed_rows: Integers | None
    bias: Bias | None
    penalties: Penalties | None
    slots: Integers | None


@overload
def sample_logits(
    logits: Like[A],
    top_k: _K = 0,
    top_p: _P = 1.0,
    *,
    logprobs: None = None,
    top_logprobs: None = None,
    **kw: Unpack[_Keywords],
) -> A: ...
@overload
def sample_logits(
    logits: Like[A],
    top_k: _K = 0,
    top_p: _P = 1.0,
    *,
    logprobs: Logprobs,
    top_logprobs: None = None,
    **kw: Unpack[_Keywords],
) -> tuple[A, A]: ...
@overload
def sample_logits(
    logits: Like[A],
    top_k: _K = 0,
    top_p: _P = 1.0,
    *,
    logprobs: Logprobs | None = None,
    top_logprobs: int,
    **kw: Unpack[_Keywords],
) -> Sampled[A]: ...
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
    top_logprobs: int | None = None,
    top_p_over: TopPOver = "top_k",
    allowed: Like[Any] | None = None,
    allowed_rows: Integers | None = None,
    bias: Bias | None = None,
    penalties: Penalties | None = None,
    slots: Integers | None = None,
) -> Any:
    """Draw as `sample` does, from `softmax(logits / temperature)`, which is never written out.

    A temperature of 0 or less picks the best token. With `logprobs`, the result is `(tokens, logprobs)`: `"raw"` is
    the token's `log_softmax` before temperature and filters, `"filtered"` after them. With `top_logprobs=n`, it is a
    `Sampled` that also has the `n` best tokens.

    The logits are edited as they are read: tokens outside the set `allowed` (bool, or xgrammar's int32 words) become
    `-inf`, and then `bias` and `penalties` apply. With `allowed_rows`, each row names its set, or -1 for none. With
    `slots`, the arrays among the filters, `temperature`, `seed`, `bias` and `penalties` are tables with an entry for
    each slot.

    It does not wait for the GPU.

    >>> import keysift as ks
    >>> ks.sample_logits([[0.0, 9.0, 0.0], [4.0, 0.0, 1.0]], top_k=[50, 0], temperature=[0.7, 0.0], seed=[11, 12])
    array([1, 0])
    """
    if logprobs is not None and (not isinstance(logprobs, str) or logprobs not in ("raw", "filtered")):
        raise ValueError(f'logprobs must be None, "raw" or "filtered", got {logprobs!r}')
    job = FILTERED_LOGPROBS if logprobs == "filtered" else RAW_LOGPROBS
    stage = _stage(allowed, allowed_rows, bias, penalties, slots)
    if top_logprobs is None:
        outputs = run(
            "logits", job if logprobs else TOKENS, logits, top_k, top_p, temperature, min_p, top_p_over, stage, seed,
            offset, generator, default,
        )  # fmt: skip
        return (outputs[0], outputs[1]) if logprobs else outputs[0]
    if (count := as_count(top_logprobs, "top_logprobs", False)) > MAX_SORTED_K:
        raise ValueError(f"top_logprobs must be at most {MAX_SORTED_K}, got {count}")
    outputs = run(
        "logits", job, logits, top_k, top_p, temperature, min_p, top_p_over, stage or Stage(), seed, offset, generator,
        default, top_count=count,
    )  # fmt: skip
    return Sampled(*outputs[:5])


def _stage(allowed: Any, allowed_rows: Any, bias: Any, penalties: Any, slots: Any) -> Stage | None:
    if allowed is None and allowed_rows is None and bias is None and penalties is None and slots is None:
        return None
    return Stage(allowed, allowed_rows, bias, penalties, slots)


def filter_probs(
    probs: Like[A],
    top_k: Integers | None = 0,
    top_p: Floats | None = 1.0,
    *,
    min_p: Floats | None = 0.0,
    top_p_over: TopPOver = "top_k",
) -> A:
    """Return the distribution that `sample` draws from, in float32: kept tokens sum to 1, and the others are 0.

    It does not wait for the GPU.

    >>> import keysift as ks
    >>> ks.filter_probs([1.0, 3.0, 1.0, 0.5], top_k=2)
    array([0.25, 0.75, 0.  , 0.  ], dtype=float32)
    """
    return run("probs", FILTER, probs, top_k, top_p, 1.0, min_p, top_p_over)[1]


def filter_logits(
    logits: Like[A],
    top_k: Integers | None = 0,
    top_p: Floats | None = 1.0,
    *,
    temperature: Floats | None = 1.0,
    min_p: Floats | None = 0.0,
    top_p_over: TopPOver = "top_k",
    allowed: Like[Any] | None = None,
    allowed_rows: Integers | None = None,
    bias: Bias | None = None,
    penalties: Penalties | None = None,
    slots: Integers | None = None,
) -> A:
    """Return `logits / temperature` in float32, with `-inf` for each token that `sample_logits` would drop.

    A temperature of 0 or less keeps the best token, unscaled. The logits are first edited as `sample_logits` says.

    It does not wait for the GPU.

    >>> import keysift as ks
    >>> ks.filter_logits([1.0, 3.0, 1.0, 0.5], top_k=2, temperature=0.5)
    array([  2.,   6., -inf, -inf], dtype=float32)
    """
    stage = _stage(allowed, allowed_rows, bias, penalties, slots)
    return run("logits", FILTER, logits, top_k, top_p, temperature, min_p, top_p_over, stage)[1]
