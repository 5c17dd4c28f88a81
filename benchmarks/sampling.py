"""Sampling against FlashInfer and PyTorch, on a real model's logits."""

import functools
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import torch

import keysift as ks
from benchmarks import flashinfer_peer as flashinfer
from benchmarks import harness
from benchmarks.harness import LIMIT, OURS, Case, Result, copy_time, gpu_time, wall_time
from benchmarks.model_logits import batch_of_logits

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
    batches: tuple[int, ...] = BATCHES


SETTINGS = SMALL_K, LARGE_K, P_ALONE, MIXED, NO_FILTER = (
    Setting("k=50 p=0.9", (50,), 0.9),
    Setting("k=1000 p=0.95", (1000,), 0.95),
    Setting("p=0.95", (0,), 0.95),
    Setting("mixed k p=0.95", (20, 50, 0, 1000), 0.95, (4, 16, 64, 256)),
    Setting("no filter", (0,), 1.0, (1, 64, 256, 1024)),
)


def cases() -> Iterator[Case]:
    bind = functools.partial
    # cake_sampling slows down where the likely tokens lie together, as the model has them, so the rest are shuffled.
    kinds = {"probs": SETTINGS, "unshuffled probs": SETTINGS[:2], "bf16 logits": SETTINGS, "float32 logits": SETTINGS}
    for kind, settings in kinds.items():
        for setting in settings:
            for batch in setting.batches:
                yield Case(f"{kind}, {setting.name}, {batch:,} × {VOCAB:,}", bind(on_gpu, kind, setting, batch, VOCAB))
    for kind, vocab in (("probs", 32_000), ("probs", 262_144), ("flat probs", VOCAB), ("equal probs", VOCAB)):
        for setting in (SMALL_K, P_ALONE):
            for batch in (1, 64):
                yield Case(f"{kind}, {setting.name}, {batch} × {vocab:,}", bind(on_gpu, kind, setting, batch, vocab))
    for batch in 256, 1024:
        yield Case(
            f"flat probs, {P_ALONE.name}, {batch:,} × {VOCAB:,}", bind(on_gpu, "flat probs", P_ALONE, batch, VOCAB)
        )
    for batch in 1, 64, 256:
        yield Case(f"filtered logprobs, {P_ALONE.name}, {batch} × {VOCAB:,}", bind(with_logprobs, batch))
    for rows, vocab in (10**6, 4), (65_536, 18), (65_536, 362), (16_384, 2048), (4096, 8192):
        yield Case(f"small vocabulary, {rows:,} × {vocab:,}", bind(small_vocabulary, rows, vocab))
    yield Case(f"eager, {SMALL_K.name}, 1 × {VOCAB:,}", eager)
    for setting in (SMALL_K, P_ALONE):
        yield from harness.cpu_cases(f"probs, {setting.name}, 32 × {VOCAB:,}", bind(on_cpu, setting))


def on_gpu(kind: str, setting: Setting, batch: int, vocab: int) -> Result:
    inputs = _inputs(kind, batch, vocab)
    top_k, top_p = _parameters(setting, batch, vocab, "cuda")
    filters = (
        top_k if any(setting.top_ks) else None,
        top_p if setting.top_p < 1 else None,
        max(setting.top_ks) if all(setting.top_ks) else None,
    )

    def timers(ways, batches, probs, slack=1e-4):
        def time(draw):
            check(draw(batches[0], 0), probs, top_k, top_p, slack)
            return _in_turn(draw, batches)

        return {name: functools.partial(time, draw) for name, draw in ways.items()}

    if "logits" in kind:
        temperature, probs = (
            torch.full((batch,), TEMPERATURE, device="cuda"),
            (inputs[0].float() / TEMPERATURE).softmax(-1),
        )
        ours = functools.partial(ks.sample_logits, temperature=temperature)
        ways = timers(flashinfer.after_softmax(*filters, temperature), inputs, probs)
        # Its logits samplers are spared the division by the temperature, and may round the softmax to 16 bits.
        scaled = [logits / TEMPERATURE for logits in inputs]
        ways |= timers(flashinfer.from_logits(*filters), scaled, scaled[0].float().softmax(-1), slack=0.01)
    else:
        ours, probs = ks.sample, inputs[0]
        ways = timers(flashinfer.from_probs(*filters), inputs, probs)
    # Each side is told which filters are off. Every release of keysift takes these numbers, so they can be compared.
    given = top_k if any(setting.top_ks) else 0, top_p if setting.top_p < 1 else 1.0
    our_time = timers({OURS: lambda x, offset: ours(x, *given, seed=1, offset=offset)}, inputs, probs)[OURS]
    result = Result({OURS: our_time()}).beside_best(flashinfer.NAME, ways)
    if kind == "probs" and vocab == VOCAB and setting is not NO_FILTER:
        result.beside(SORT, sorting_time, probs, top_k, top_p)
    return result.beside(LIMIT, copy_time, inputs[0].nbytes, len(inputs))


def sorting_time(*arguments: torch.Tensor) -> float:
    check(by_sorting(*arguments), *arguments)
    return gpu_time(lambda: by_sorting(*arguments))


def with_logprobs(batch: int) -> Result:
    inputs = _inputs("bf16 logits", batch, VOCAB)

    def draw(logits, offset, logprobs=None):
        return ks.sample_logits(logits, top_p=P_ALONE.top_p, seed=1, offset=offset, logprobs=logprobs)

    (tokens, logprobs), probs = draw(inputs[0], 0, "filtered"), inputs[0].float().softmax(-1)
    check(tokens, probs, *_parameters(P_ALONE, batch, VOCAB, "cuda"))
    mass = probs.sort(descending=True).values.cumsum(-1, dtype=torch.float64)
    nucleus = mass.gather(-1, (mass < P_ALONE.top_p).sum(-1, keepdim=True))
    assert torch.allclose(logprobs.double(), (probs.gather(-1, tokens[:, None]) / nucleus).log()[:, 0], atol=0.02)
    time = _in_turn(functools.partial(draw, logprobs="filtered"), inputs)
    return Result({OURS: time}, notes={LIMIT: "without logprobs"}).beside(LIMIT, _in_turn, draw, inputs)


def small_vocabulary(rows: int, vocab: int) -> Result:
    inputs = [torch.randn(rows, vocab, device="cuda") for _ in range(harness.copies_past_l2(4 * rows * vocab))]

    def time(draw):
        check_law(draw(inputs[0], 0), inputs[0].softmax(-1))
        return gpu_time([functools.partial(draw, logits, 4 * i) for i, logits in enumerate(inputs)])

    result = Result({OURS: time(lambda logits, offset: ks.sample_logits(logits, seed=1, offset=offset))})
    result.beside("torch Gumbel-max", time, lambda x, _: (x - torch.empty_like(x).exponential_().log_()).argmax(-1))
    ways = flashinfer.from_logits(None, None, None)
    result.beside_best(flashinfer.NAME, {name: functools.partial(time, draw) for name, draw in ways.items()})
    return result.beside(LIMIT, copy_time, rows * (4 * vocab + 8), len(inputs))


def eager() -> Result:
    probs, calls = _inputs("probs", 1, VOCAB)[0], {}

    def enter(name, sample, **seed):
        check(sample(probs, 50, 0.9), probs, *_parameters(SMALL_K, 1, VOCAB, "cuda"))
        calls[name] = functools.partial(sample, probs, 50, 0.9, **seed)
        calls[f"{name} unseeded"] = functools.partial(sample, probs, 50, 0.9)

    def enter_cake():
        cake = harness.need("flashinfer.cake_sampling").top_k_top_p_sampling_from_probs
        enter(flashinfer.NAME, cake, philox_seed=1, philox_offset=4)

    enter(OURS, ks.sample, seed=1, offset=4)
    harness.attempt(flashinfer.NAME, enter_cake)
    # The host's speed drifts, so the contestants take short turns.
    turns = [{name: wall_time(call, repeats=200, budget=0) for name, call in calls.items()} for _ in range(9)]
    medians = {name: statistics.median(turn[name] for turn in turns) for name in calls}
    times = {name: medians.pop(name, None) for name in (OURS, flashinfer.NAME)}
    return Result(times, "wall", {name: round(time, 1) for name, time in medians.items()})


def on_cpu(setting: Setting) -> Result:
    probs = torch.from_numpy(batch_of_logits(32, VOCAB)).softmax(-1)
    top_k, top_p = _parameters(setting, len(probs), VOCAB, "cpu")

    def time(draw, *filters):
        check(draw(probs, *filters), probs, top_k, top_p)
        return wall_time(lambda: draw(probs, *filters))

    result = Result({OURS: time(ks.sample, top_k, top_p)}, "wall", {LIMIT: "a sum of each row"})
    if setting is P_ALONE:
        result.beside(SORT, time, by_sorting, top_k, top_p)
    else:
        result.beside("torch.topk + multinomial", time, by_topk, setting.top_ks[0], setting.top_p)
    return result.beside(LIMIT, wall_time, lambda: probs.sum(-1))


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


def check(tokens: torch.Tensor, probs: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor, slack=1e-4) -> None:
    """Every token is as likely as one that the filters keep. The peers keep all that tie on a cut."""
    if (top_k >= probs.shape[1]).all() and (top_p >= 1).all():
        return check_law(tokens, probs)
    ordered = probs.sort(descending=True).values
    in_top_k = ordered >= ordered.gather(-1, top_k[:, None].long() - 1)
    chosen = probs.gather(-1, tokens[:, None].long())
    ahead, total = ((ordered * mask).sum(-1, dtype=torch.float64) for mask in (ordered > chosen, in_top_k))
    assert ((ordered > chosen).sum(-1) < top_k).all(), "a token is outside top-k"
    assert (ahead < (top_p + slack) * total).all(), "a token is outside top-p"


def check_law(tokens: torch.Tensor, probs: torch.Tensor) -> None:
    """The drawn tokens' probabilities add up to what is expected, within six deviations and one row."""
    chosen, mean = probs.gather(-1, tokens[:, None].long()), probs.square().sum(-1)
    variance = (probs.pow(3).sum(-1) - mean.square()).clamp(min=0).sum()
    assert (chosen > 0).all() and (chosen.sum() - mean.sum()).abs() < 6 * variance.sqrt() + probs.max()


def _in_turn(draw, batches: list[torch.Tensor]) -> float:
    return gpu_time([functools.partial(draw, batches[i % len(batches)], 4 * i) for i in range(OFFSETS)], budget=0.01)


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
    copies = harness.copies_past_l2(nbytes) if nbytes > room else max(1, min(OFFSETS, room // 2 // nbytes))
    if kind in ("flat probs", "equal probs"):
        spread = 0.1 if kind == "flat probs" else 0.0
        return [(spread * torch.randn(batch, vocab, device="cuda")).softmax(-1) for _ in range(copies)]
    real = _real_logits(vocab)
    logits = [real[rows] for rows in torch.arange(copies * batch, device="cuda").view(copies, batch) % len(real)]
    if kind != "unshuffled probs":
        logits = [rows[:, torch.randperm(vocab, device="cuda")].contiguous() for rows in logits]
    if "logits" in kind:
        return logits if kind == "bf16 logits" else [rows.float() for rows in logits]
    return [rows.softmax(-1, torch.float32) for rows in logits]
