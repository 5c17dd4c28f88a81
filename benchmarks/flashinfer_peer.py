"""FlashInfer's ways to draw from one distribution. Each is a function of a batch and an offset."""

import functools

from benchmarks.harness import Absent, need

NAME = "FlashInfer"


def sampling():
    return need("flashinfer.sampling")


def from_probs(top_k, top_p, greatest_k: int | None):
    """`top_k` and `top_p` are tensors, or `None` where off. `greatest_k` is `None` unless every row has a `k`."""

    def cake(probs, offset):
        return need("flashinfer.cake_sampling").top_k_top_p_sampling_from_probs(
            probs, top_k, top_p, top_k_max=greatest_k, philox_seed=1, philox_offset=offset
        )

    name, *filters = ["sampling"] if top_p is None else ["top_p_sampling", top_p]
    if top_k is not None:
        name, *filters = "top_k_top_p_sampling", top_k, top_p
    ways = {
        name: lambda probs, offset: getattr(sampling(), f"{name}_from_probs")(probs, *filters, seed=1, offset=offset)
    }
    return ways | ({"cake_sampling": cake} if greatest_k else {})


def after_softmax(top_k, top_p, greatest_k: int | None, temperature):
    def join(draw):
        return lambda logits, offset: draw(sampling().softmax(logits, temperature), offset)

    return {f"softmax + {name}": join(draw) for name, draw in from_probs(top_k, top_p, greatest_k).items()}


def from_logits(top_k, top_p, greatest_k: int | None):
    """These take no temperature, and there is none for top-p alone."""

    def filtered(logits, offset, bound=None):
        if bound and (reason := _why_no_topk_module()):
            raise Absent(reason)
        return sampling().top_k_top_p_sampling_from_logits(logits, top_k, top_p, seed=1, offset=offset, top_k_max=bound)

    if top_p is None:
        return {"sampling_from_logits": lambda x, offset: sampling().sampling_from_logits(x, seed=1, offset=offset)}
    ways = {} if top_k is None else {"top_k_top_p_sampling_from_logits": filtered}
    if greatest_k and greatest_k <= 256:  # Up to this k, it can select the k best first.
        ways["top_k_top_p_sampling_from_logits with top_k_max"] = functools.partial(filtered, bound=greatest_k)
    return ways


@functools.cache
def _why_no_topk_module() -> str | None:
    """A slim installation can have the samplers ready-built, and lack the sources of this other module."""
    try:
        need("flashinfer.topk").get_topk_module()
    except Exception as error:
        return f"FlashInfer's top-k module cannot be loaded ({type(error).__name__})"
    return None
