"""Sampling against FlashInfer and PyTorch, on a real model's logits."""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import torch

import keysift as ks
from benchmarks.harness import LIMIT, OURS, Case, Result, copies_past_l2, copy_time, gpu_time, peer, wall_time
from benchmarks.model_logits import batch_of_logits
from keysift.runtime import pool

VOCAB = 128_256
BATCHES = (1, 16, 64, 256)
OFFSETS = 16
TEMPERATURE = 0.8
SORT = "torch sort + cumsum"


class Setting(NamedTuple):
    name: str
    top_ks: tuple[int, ...]
    """Repeated down the batch; 0 is off."""
    top_p: float


SETTINGS = SMALL_K, LARGE_K, P_ALONE, MIXED = (
    Setting("k=50 p=0.9", (50,), 0.9),
    Setting("k=1000 p=0.95", (1000,), 0.95),
    Setting("p=0.95", (0,), 0.95),
    Setting("mixed k p=0.95", (20, 50, 0, 1000), 0.95),
)


def cases() -> Iterator[Case]:
    # cake_sampling slows down where the likely tokens lie together, so it also gets them spread over the row.
    for kind, settings in (("probs", SETTINGS), ("shuffled probs", (SMALL_K, LARGE_K)), ("bf16 logits", SETTINGS)):
        for setting in settings:
            runs = [functools.partial(on_gpu, kind, setting, batch, VOCAB) for batch in BATCHES]
            for batch, run in zip(BATCHES, runs, strict=True):
                yield Case(f"{kind}, {setting.name}, {batch} × {VOCAB}", run)
            yield Case(f"{kind}, {setting.name}, geometric mean", functools.partial(geometric_mean, runs))
    yield Case(f"eager, {SMALL_K.name}, 1 × {VOCAB}", eager)
    for kind, vocab in (("probs", 32_000), ("probs", 262_144), ("flat probs", VOCAB), ("equal probs", VOCAB)):
        for setting in (SMALL_K, P_ALONE):
            for batch in (1, 64):
                run = functools.partial(on_gpu, kind, setting, batch, vocab)
                yield Case(f"{kind}, {setting.name}, {batch} × {vocab}", run)
    for setting in (SMALL_K, P_ALONE):
        name = f"probs, {setting.name}, 32 × {VOCAB}"
        yield Case(name, functools.partial(on_cpu, setting), "cpu")
        yield Case(f"{name}, one thread", functools.partial(on_one_thread, setting), "cpu")


@functools.cache
def on_gpu(kind: str, setting: Setting, batch: int, vocab: int) -> Result:
    inputs = _inputs(kind, batch, vocab)
    top_k, top_p = _parameters(setting, batch, vocab, "cuda")
    flashinfer_name, flashinfer = _flashinfer(setting, top_k, top_p)
    if kind == "bf16 logits":
        temperature = torch.full((batch,), TEMPERATURE, device="cuda")
        # The peer is spared the division by the temperature: it gets logits that were scaled beforehand.
        scaled = [(logits / TEMPERATURE) for logits in inputs]
        softmax = functools.partial(torch.softmax, dim=-1, dtype=torch.float32)
        ours = functools.partial(ks.sample_logits, top_k=top_k, top_p=top_p, temperature=temperature, seed=1)
        contestants = {
            OURS: (lambda x, offset: ours(x, offset=offset), inputs, softmax(inputs[0].float() / TEMPERATURE)),
            f"softmax + {flashinfer_name}": (
                flashinfer and (lambda x, offset: flashinfer(softmax(x), offset)),
                scaled,
                softmax(scaled[0]),
            ),
        }
    else:
        contestants = {
            OURS: (lambda x, offset: ks.sample(x, top_k, top_p, seed=1, offset=offset), inputs, inputs[0]),
            flashinfer_name: (flashinfer, inputs, inputs[0]),
        }
        if kind == "probs" and vocab == VOCAB:
            contestants[SORT] = lambda x, _: by_sorting(x, top_k, top_p), inputs, inputs[0]
    times = {}
    for name, (draw, batches, probs) in contestants.items():
        if draw:
            check(draw(batches[0], 0), probs, top_k, top_p)
        steps = range(1 if name == SORT else OFFSETS)
        times[name] = draw and gpu_time(
            [functools.partial(draw, batches[i % len(batches)], 4 * i) for i in steps], budget=0.02
        )
    return Result({**times, LIMIT: copy_time(inputs[0].nbytes, len(inputs))})


def geometric_mean(runs: list[Callable[[], Result]]) -> Result:
    times = [run().times for run in runs]
    return Result({name: time and statistics.geometric_mean(t[name] for t in times) for name, time in times[0].items()})


def eager() -> Result:
    probs = _inputs("probs", 1, VOCAB)[0]
    cake = peer("flashinfer.cake_sampling")
    calls = {
        OURS: functools.partial(ks.sample, probs, 50, 0.9),
        "FlashInfer cake_sampling": cake and functools.partial(cake.top_k_top_p_sampling_from_probs, probs, 50, 0.9),
    }
    seeds = {"seed": 1, "offset": 4}, {"philox_seed": 1, "philox_offset": 4}
    timed = {}
    for (name, call), seed in zip(calls.items(), seeds, strict=True):
        if call:
            check(call(), probs, *_parameters(SMALL_K, 1, VOCAB, "cuda"))
            timed |= {name: functools.partial(call, **seed), f"{name} unseeded": call}
    # The host's speed drifts, so the contestants take short turns.
    turns = [{name: wall_time(call, repeats=200, budget=0) for name, call in timed.items()} for _ in range(9)]
    medians = {name: statistics.median(turn[name] for turn in turns) for name in timed}
    notes = {name: round(time, 1) for name, time in medians.items() if name not in calls}
    return Result({name: medians.get(name) for name in calls}, "wall", notes)


def on_cpu(setting: Setting) -> Result:
    probs = torch.from_numpy(batch_of_logits(32, VOCAB)).softmax(-1)
    top_k, top_p = _parameters(setting, len(probs), VOCAB, "cpu")
    calls = {OURS: lambda: ks.sample(probs, top_k, top_p)}
    if setting is P_ALONE:
        calls[SORT] = lambda: by_sorting(probs, top_k, top_p)
    else:
        calls["torch.topk + multinomial"] = lambda: by_topk(probs, setting.top_ks[0], setting.top_p)
    for call in calls.values():
        check(call(), probs, top_k, top_p)
    calls[LIMIT] = lambda: probs.sum(-1)
    return Result({name: wall_time(call) for name, call in calls.items()}, "wall", {"threads": torch.get_num_threads()})


def on_one_thread(setting: Setting) -> Result:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with mock.patch.object(pool, "threads", lambda: 1):
            return on_cpu(setting)
    finally:
        torch.set_num_threads(threads)


def by_sorting(probs: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    ordered, tokens = probs.sort(descending=True)
    mass = ordered.cumsum(-1)
    last = torch.searchsorted(mass, top_p[:, None] * mass.gather(-1, top_k[:, None].long() - 1))
    point = torch.rand(len(probs), 1, device=probs.device) * mass.gather(-1, last)
    return tokens.gather(-1, torch.searchsorted(mass, point))[:, 0]


def by_topk(probs: torch.Tensor, k: int, top_p: float) -> torch.Tensor:
    best, tokens = probs.topk(k)
    mass = best.cumsum(-1)
    return tokens.gather(-1, torch.multinomial(best * (mass - best < top_p * mass[:, -1:]), 1))[:, 0]


def check(tokens: torch.Tensor, probs: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor) -> None:
    """Every token is as likely as one that the filters keep. The peers keep all that tie on a cut."""
    ordered = probs.sort(descending=True).values
    in_top_k = ordered >= ordered.gather(-1, top_k[:, None].long() - 1)
    chosen = probs.gather(-1, tokens[:, None].long())
    ahead, total = ((ordered * mask).sum(-1, dtype=torch.float64) for mask in (ordered > chosen, in_top_k))
    assert ((ordered > chosen).sum(-1) < top_k).all(), "a token is outside top-k"
    assert (ahead < (top_p + 1e-4) * total).all(), "a token is outside top-p"


def _flashinfer(setting: Setting, top_k: torch.Tensor, top_p: torch.Tensor) -> tuple[str, Callable | None]:
    """Its fastest sampler of the same distribution, as a function of probabilities and an offset."""
    if setting in (SMALL_K, LARGE_K):
        cake = peer("flashinfer.cake_sampling")
        return "FlashInfer cake_sampling", cake and (
            lambda probs, offset: cake.top_k_top_p_sampling_from_probs(
                probs, top_k, top_p, top_k_max=setting.top_ks[0], philox_seed=1, philox_offset=offset
            )
        )
    module = peer("flashinfer.sampling")
    name, filters = ("top_p", (top_p,)) if setting is P_ALONE else ("top_k_top_p", (top_k, top_p))
    function = module and getattr(module, f"{name}_sampling_from_probs")
    return f"FlashInfer {name}", function and (lambda probs, offset: function(probs, *filters, seed=1, offset=offset))


def _parameters(setting: Setting, batch: int, vocab: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    top_k = [setting.top_ks[row % len(setting.top_ks)] or vocab for row in range(batch)]
    return torch.tensor(top_k, dtype=torch.int32, device=device), torch.full((batch,), setting.top_p, device=device)


@functools.lru_cache(1)
def _real_logits(vocab: int) -> torch.Tensor:
    return torch.from_numpy(batch_of_logits(max(BATCHES), vocab)).cuda().bfloat16()


def _inputs(kind: str, batch: int, vocab: int) -> list[torch.Tensor]:
    """Batches to take turns. Small ones stay in L2, as the model's last layer leaves them; large ones do not."""
    nbytes = batch * vocab * (2 if kind == "bf16 logits" else 4)
    room = torch.cuda.get_device_properties(0).L2_cache_size // 2
    copies = copies_past_l2(nbytes) if nbytes > room else max(1, min(OFFSETS, room // 2 // nbytes))
    if kind in ("flat probs", "equal probs"):
        spread = 0.1 if kind == "flat probs" else 0.0
        return [(spread * torch.randn(batch, vocab, device="cuda")).softmax(-1) for _ in range(copies)]
    logits = [_real_logits(vocab).roll(-copy * batch, 0)[:batch].clone() for copy in range(copies)]
    if kind == "shuffled probs":
        logits = [rows[:, torch.randperm(vocab, device="cuda")] for rows in logits]
    return logits if kind == "bf16 logits" else [rows.softmax(-1, torch.float32) for rows in logits]
