"""A server's whole sampler stage against vLLM's Triton kernels, and on the CPU against PyTorch."""

import functools
from types import SimpleNamespace

import torch

import keysift as ks
from benchmarks.harness import LIMIT, OURS, Case, Result, copy_time, cpu_cases, gpu_time, need, wall_time

VOCAB, TOP_N, DRAFTS = 128_256, 20, 3
PROMPT, OUTPUT, BIASES = 512, 256, 8
REPETITION, FREQUENCY, PRESENCE = 1.1, 0.2, 0.3


def make_batch(rows, group):
    """Returns Zipf logits, `group` rows a request, in vLLM's buffers. A quarter of the requests have a grammar."""
    torch.manual_seed(0)
    s, n, i32 = SimpleNamespace(), rows // group, torch.int32
    order = torch.rand(rows, VOCAB).argsort(1)
    zipf = 20 - 1.6 * torch.arange(1, VOCAB + 1).log() + 0.3 * torch.randn(rows, VOCAB)
    s.logits = torch.empty_like(zipf).scatter_(1, order, zipf).bfloat16()
    s.t, s.p = torch.tensor([0.7, 1.0, 0.6, 0.0] * n)[:n], torch.tensor([0.9, 0.95, 0.95, 1.0] * n)[:n]
    s.k, s.min_p = torch.tensor([50, VOCAB, 20, VOCAB] * n, dtype=i32)[:n], torch.tensor([0.0, 0.0, 0.02, 0.0] * n)[:n]
    s.seed, s.pos = torch.arange(n) + 7, 600 + torch.arange(rows) % group
    s.map, s.local = torch.arange(rows, dtype=i32) // group, torch.arange(rows, dtype=i32) % group
    s.requests, s.starts = torch.arange(n, dtype=i32), torch.arange(n + 1, dtype=i32) * group
    s.row = SimpleNamespace(**{name: getattr(s, name)[s.map] for name in ("t", "p", "k", "min_p", "seed")})

    s.penalties = [torch.full((n,), penalty) for penalty in (REPETITION, FREQUENCY, PRESENCE)]
    s.history = order[::group].gather(1, (torch.rand(n, PROMPT + OUTPUT) ** 4 * 2000).long())
    s.counts = torch.zeros(n, VOCAB, dtype=i32).scatter_add_(1, s.history[:, PROMPT:], torch.ones(n, OUTPUT, dtype=i32))
    s.in_prompt = torch.zeros(n, VOCAB, dtype=torch.bool).scatter_(1, s.history[:, :PROMPT], True)
    s.allowed, s.bits = torch.rand(-(-n // 4), VOCAB) < 0.5, (1 << torch.arange(32)).int()
    s.prompt_mask, s.grammar_mask = ((x.view(len(x), -1, 32) * s.bits).sum(2).int() for x in (s.in_prompt, s.allowed))
    s.ids, s.bias, s.stop = torch.zeros(n, 1024, dtype=i32), torch.zeros(n, 1024), torch.zeros(n, 128, dtype=i32)
    s.biased = order[::group, 5 : 5 + BIASES]
    s.ids[:, :BIASES], s.bias[:, :BIASES] = s.biased, torch.randn(n, BIASES)
    s.zeros, s.bias_counts = torch.zeros(n, dtype=i32), torch.full((n,), BIASES, dtype=i32)

    s.inputs = order[:, 0].roll(1).int()  # Row r + 1 holds the draft that row r verifies.
    s.draft_logits = (s.logits.view(n, group, VOCAB)[:, :-1] + 0.5 * torch.randn(n, group - 1, VOCAB)).bfloat16()

    s.grammar_rows = s.requests.masked_fill(s.requests >= len(s.allowed), -1)
    s.drafts, s.offsets = s.inputs.view(n, group)[:, 1:].contiguous(), s.pos[::group].contiguous()
    s.scaled_draft_logits = (s.draft_logits / s.t.masked_fill(s.t == 0, 1)[:, None, None]).bfloat16()
    return s


def stage_of(s):
    """keysift reads the same buffers as vLLM, through the same table of slots."""
    stage = {"allowed": s.grammar_mask, "allowed_rows": s.grammar_rows, "bias": ks.Bias(s.ids, s.bias, s.bias_counts)}
    return stage | {"penalties": ks.Penalties(s.counts, s.prompt_mask, *s.penalties), "slots": s.map}


def with_keysift(s, edits=False, top_logprobs=None):
    return ks.sample_logits(
        s.logits, s.k, s.p, temperature=s.t, min_p=s.min_p, seed=s.seed, offset=s.pos, top_p_over="top_k_and_min_p",
        top_logprobs=top_logprobs, **(stage_of(s) if edits else {}),
    )  # fmt: skip


class WithKeysift:
    plain = staticmethod(with_keysift)

    @staticmethod
    def edited(s):
        return with_keysift(s, True)

    @staticmethod
    def scored(s):
        return with_keysift(s, True, TOP_N)

    @staticmethod
    def verify(s, with_logits):
        return ks.verify_drafts(
            s.logits, s.drafts, s.k, s.p, draft_logits=s.scaled_draft_logits if with_logits else None,
            row_ptr=s.starts, temperature=s.t, min_p=s.min_p, seed=s.seed, offset=s.offsets, slots=s.requests,
            top_p_over="top_k_and_min_p",
        )  # fmt: skip


class WithVllm:
    """The calls of vLLM's `Sampler.sample` and model runner, in their order, for a batch with a seeded request."""

    @staticmethod
    def edit(s):
        mask, grammar = s.grammar_mask, _vllm("structured_outputs")._apply_grammar_bitmask_kernel
        grammar[len(mask), -(-VOCAB // 8192)](
            s.logits, VOCAB, s.requests, s.starts, mask, mask.stride(0), VOCAB, MASK_STRIDE=1
        )
        x, none = s.logits.float(), s.zeros
        _vllm("sample.logit_bias").apply_logit_bias(
            x, s.map, s.pos, none, s.ids, s.bias_counts, s.ids, s.bias, none, none, none, s.stop
        )
        _vllm("sample.penalties").apply_penalties(x, s.map, s.inputs, s.local, *s.penalties, s.prompt_mask, s.counts)
        return x

    @staticmethod
    def filter(s, x):
        x = x.float()
        _vllm("sample.gumbel").apply_temperature(x, s.map, s.t)
        _vllm("sample.min_p").apply_min_p(x, s.map, s.min_p)
        triton = need("vllm.v1.sample.ops.topk_topp_triton")
        return triton.apply_top_k_top_p_triton(x, s.row.k, s.row.p, has_topp_only_rows=True)

    @staticmethod
    def draw(s, x):
        return _vllm("sample.gumbel").gumbel_sample(
            WithVllm.filter(s, x), s.map, s.t, s.seed, s.pos, apply_temperature=False, is_drafting=False
        )

    @staticmethod
    def plain(s):
        return WithVllm.draw(s, s.logits)

    @staticmethod
    def edited(s):
        return WithVllm.draw(s, WithVllm.edit(s))

    @staticmethod
    def scored(s):
        return _vllm("sample.logprob").compute_topk_scores(s.logits, TOP_N, WithVllm.edited(s))[:3]

    @staticmethod
    def verify(s, with_logits):
        drafts = SimpleNamespace(values=s.draft_logits, row_mapping=None) if with_logits else None
        layout = s.inputs, s.starts, s.pos, s.requests, s.map, s.local
        return _vllm("spec_decode.rejection_sampler_utils").rejection_sample(
            WithVllm.filter(s, s.logits), drafts, *layout, s.t, s.seed, DRAFTS
        )


class WithTorch:
    """It edits only the tokens of the history, and sorts only the rows that have no top-k."""

    @staticmethod
    def scored(s):
        x = s.logits.float()
        x[: len(s.allowed)].masked_fill_(~s.allowed, -torch.inf)
        raw = x.log_softmax(1)
        seen, counts = (
            x.scatter_add_(1, s.biased, s.bias[:, :BIASES]).gather(1, s.history),
            s.counts.gather(1, s.history),
        )
        seen = (
            torch.where(seen > 0, seen / REPETITION, seen * REPETITION) - FREQUENCY * counts - PRESENCE * (counts > 0)
        )
        x.scatter_(1, s.history, seen)
        tokens = torch.empty(len(x), 1, dtype=torch.int64)
        for kind in range(4):  # The requests' parameters repeat so.
            best, order = x[kind::4].topk(1 if s.t[kind] == 0 else int(s.k[kind]))
            weights = (best / (s.t[kind] or 1)).softmax(1)
            mass = weights.masked_fill_(weights < s.min_p[kind] * weights[:, :1], 0).cumsum(1)
            kept = mass.gather(1, torch.searchsorted(mass, s.p[kind] * mass[:, -1:]))
            tokens[kind::4] = order.gather(1, torch.searchsorted(mass, kept * torch.rand_like(kept)))
        ids = torch.cat([tokens, raw.topk(TOP_N).indices], 1)
        logprobs = raw.gather(1, ids)
        return ids, logprobs, (raw >= logprobs[:, :1]).sum(1)


def _vllm(module):
    return need(f"vllm.v1.worker.gpu.{module}")


def check_tokens(s, x, tokens, used=slice(None)):
    """Each token is among its row's k best, or the best if the row is greedy."""
    chosen = x[used].float().gather(1, tokens[used, None].long())
    assert chosen.isfinite().all()
    assert ((x[used] > chosen + 1e-3).sum(1) < s.row.k.masked_fill(s.row.t == 0, 1)[used]).all()


def check_edited(s, tokens, side):
    x = s.logits.float().scatter_add(1, s.biased, s.bias[:, :BIASES])
    x[: len(s.allowed)].masked_fill_(~s.allowed, -torch.inf)
    x = torch.where(s.in_prompt | (s.counts > 0), torch.where(x > 0, x / REPETITION, x * REPETITION), x)
    x -= FREQUENCY * s.counts + PRESENCE * (s.counts > 0)
    if side is WithVllm:
        assert torch.allclose(side.edit(s), x, atol=1e-3)
    check_tokens(s, x, tokens)


def check_logprobs(s, result, side):
    if side is WithKeysift:
        pairs = (result.tokens, result.top_tokens), (result.logprobs, result.top_logprobs)
        result = *[torch.column_stack(pair) for pair in pairs], result.ranks
    ids, logprobs, ranks = result
    check_edited(s, ids[:, 0], side)
    raw = s.logits.float()
    raw[: len(s.allowed)].masked_fill_(~s.allowed, -torch.inf)
    scores = raw.gather(1, ids.long())
    assert torch.equal(scores[:, 1:], raw.topk(TOP_N).values)
    assert torch.allclose(logprobs, raw.log_softmax(1).gather(1, ids.long()), atol=1e-3)
    assert torch.equal(ranks.long(), (raw >= scores[:, :1]).sum(1))


def check_verified(s, result, _side):
    tokens, counts = result
    assert (counts >= 1).all()
    check_tokens(s, s.logits, tokens.flatten(), s.local < counts[s.map])
    accepted = s.local + 1 < counts[s.map]
    assert torch.equal(tokens.flatten()[accepted].long(), s.inputs.roll(-1)[accepted].long())


# A job is its rows a request, its calls, and their check.
JOBS = {
    "filters and seeds": (1, lambda side, s: side.plain(s), lambda s, out, _: check_tokens(s, s.logits, out)),
    "and grammar, bias, penalties": (1, lambda side, s: side.edited(s), check_edited),
    "and the top 20 logprobs": (1, lambda side, s: side.scored(s), check_logprobs),
    "verify 3 drafts": (DRAFTS + 1, lambda side, s: side.verify(s, False), check_verified),
    "verify 3 drafts with their logits": (DRAFTS + 1, lambda side, s: side.verify(s, True), check_verified),
}


def against_vllm(rows, group, job, check):
    def time(side):
        with torch.device("cuda"):
            batch = make_batch(rows, group)  # Each side has its own, since the grammar is applied in place.
        check(batch, job(side, batch), side)
        return gpu_time(functools.partial(job, side, batch))

    return Result({OURS: time(WithKeysift)}).beside("vLLM", time, WithVllm).beside(LIMIT, copy_time, 2 * rows * VOCAB)


def against_torch(rows):
    def time(side):
        check_logprobs(batch, side.scored(batch), side)
        return wall_time(functools.partial(side.scored, batch))

    batch = make_batch(rows, 1)
    return Result({OURS: time(WithKeysift)}, "wall").beside("PyTorch", time, WithTorch)


def cases():
    yield from cpu_cases(f"the whole stage, 16 × {VOCAB:,}", functools.partial(against_torch, 16))
    for name, (group, job, check) in JOBS.items():
        for rows in group, 64, 256:
            yield Case(f"{name}, {rows} × {VOCAB:,}", functools.partial(against_vllm, rows, group, job, check))
