"""Sampling and filtering, against `torch.topk` or a sort, and then an exponential race or a search of running sums."""

import functools
import math

import numpy as np
import torch

import keysift as ks
from benchmarks.sweep.cases import Job
from benchmarks.sweep.tensors import as_tensor, in_numpy, numpy_holds


class Rows:
    """A batch with its filters. A filter is a number, or a tensor with one for each row."""

    def __init__(self, draw, logits, copies=1):
        self.logits, self.vocab = logits, draw.log("vocabulary", 2, min(2**23, draw.max_size // copies))
        self.count = draw.size("rows", copies * self.vocab)
        dtype = draw.choice("dtype", (torch.float32, torch.bfloat16, torch.float16))
        rows = torch.randn(self.count, self.vocab, device=draw.device) * draw.choice("spread", (0.1, 1, 3, 6))
        # Probabilities in float16 are scaled to a greatest of 1, since those of a long row would underflow.
        probs = (rows - rows.amax(1, keepdim=True)).exp() if dtype == torch.float16 else rows.softmax(1)
        self.rows = (rows if logits else probs).to(dtype) + 0.0
        self.filters = {}
        if draw.flag("top_k", 0.4):
            self.filters["top_k"] = draw.log("top_k", 1, self.vocab - 1)
        self.most = self.filters.get("top_k")
        for name, chance, options in (
            ("top_p", 0.4, (0.3, 0.8, 0.9, 0.95, 0.99)),
            ("min_p", 0.2, (0.001, 0.05, 0.3)),
            ("temperature", 0.6 * logits, (0.3, 0.7, 1.5)),
        ):
            if draw.flag(name, chance):
                self.filters[name] = draw.choice(name, options)
        if self.filters and draw.flag("filters for each row", 0.4):
            for name, value in self.filters.items():
                own = value * (1 - torch.rand(self.count, device=draw.device) / 2)
                self.filters[name] = own.ceil().int() if name == "top_k" else own
        self.columns = {
            name: value[:, None] if torch.is_tensor(value) else value for name, value in self.filters.items()
        }

    def rankings(self):
        """Returns the ways to find the candidates, best first, and their tokens. Some filters need no order."""
        if not self.most and "top_p" not in self.filters:
            return {"": lambda rows: (rows, None)}
        ways = {"torch.sort, ": lambda rows: [each[..., : self.most] for each in rows.sort(descending=True)]}
        if self.most:
            ordered = "top_p" in self.filters or torch.is_tensor(self.filters["top_k"])
            ways["torch.topk, "] = lambda rows: rows.topk(self.most, sorted=ordered)
        return ways

    def column(self, name, values):
        """Returns a filter in a form that broadcasts over the values, which may have an axis of positions."""
        value = self.columns.get(name)
        return value[:, None] if torch.is_tensor(value) and values.ndim == 3 else value

    def draw(self, rank, rows):
        values, order = rank(rows)
        picked = by_race(self.weights(values))
        return (picked if order is None else order.gather(1, picked))[:, 0]

    def scaled(self, values):
        return values.float() / self.column("temperature", values) if "temperature" in self.filters else values

    def weights(self, values):
        """Returns the candidates' weights, which are 0 for those that the filters drop."""
        weights = self.scaled(values).softmax(-1, dtype=torch.float32) if self.logits else values.float()
        if torch.is_tensor(top_k := self.column("top_k", values)):
            weights = weights * (torch.arange(self.most, device=values.device) < top_k)
        if "top_p" in self.filters:
            mass = weights.cumsum(-1)
            weights = weights * (mass - weights < self.column("top_p", values) * mass[..., -1:])
        if "min_p" in self.filters:
            weights = weights * (weights >= self.column("min_p", values) * weights.amax(-1, keepdim=True))
        return weights

    def truth(self, slack):
        """Returns the ranked tokens, their float64 weights, and the fewest and the most that rounding could keep."""
        values, order = self.rows.float().sort(descending=True, stable=True)
        values = values.double()
        weights = ((values - values[:, :1]) / self.columns.get("temperature", 1)).exp() if self.logits else values
        ranks = torch.arange(self.vocab, device=values.device)
        allowed = (ranks < self.columns.get("top_k", self.vocab)) & (values > -math.inf if self.logits else values > 0)
        weights = weights * allowed / weights[:, :1]
        before = (weights.cumsum(1) - weights) / weights.sum(1, keepdim=True)

        def kept(slack):
            top_p, min_p = self.columns.get("top_p", 2), self.columns.get("min_p", 0)
            return (allowed & (before < top_p + slack) & (weights >= min_p * (1 - slack))).sum(1, keepdim=True)

        return order, weights, kept(-slack), kept(slack)


def by_race(weights):
    return (weights / torch.empty_like(weights).exponential_()).argmax(-1, keepdim=True)


def by_search(weights):
    mass = weights.cumsum(1)
    return torch.searchsorted(mass, mass[:, -1:] * (1 - torch.rand_like(mass[:, -1:])))


def drawing(draw, logits):
    batch = Rows(draw, logits)
    options = {"logprobs": draw.choice("logprobs", (None, None, "raw", "filtered"))} if logits else {}
    logprobs, seeds = options.get("logprobs"), draw.choice("seed", ("none", "one", "for each row"))
    seed = {"none": None, "one": 1, "for each row": torch.randint(2**62, (batch.count,), device=draw.device)}[seeds]

    def peer(rank, pick, rows):
        values, order = rank(rows)
        weights = batch.weights(values)
        picked = pick(weights)
        tokens = picked if order is None else order.gather(1, picked)
        if logprobs == "raw":
            return tokens, rows.log_softmax(1, dtype=torch.float32).gather(1, tokens)
        return (tokens, (weights.gather(1, picked) / weights.sum(1, keepdim=True)).log()) if logprobs else tokens

    def gumbel_max(rows):
        noise = torch.empty_like(rows, dtype=torch.float32).exponential_().log_()
        return (batch.scaled(rows) - noise).argmax(1)

    def with_numpy(rows):
        weights = rows.astype(np.float32, copy=False)
        if logits:
            weights = np.exp(
                (weights - weights.max(1, keepdims=True)) / np.float32(batch.columns.get("temperature", 1))
            )
        mass = weights.cumsum(1, dtype=np.float64)
        return (mass < mass[:, -1:] * np.random.random((batch.count, 1))).sum(1)

    def check(result, ours):
        tokens = as_tensor(result[0] if logprobs else result).view(-1, 1)
        order, weights, fewest, most = batch.truth(1e-4)
        assert ((tokens >= 0) & (tokens < batch.vocab)).all(), "a token is out of range"
        ranks = (order == tokens).int().argmax(1, keepdim=True)
        weight, mass = weights.gather(1, ranks), weights.cumsum(1)
        if not ours:
            # Peers break ties and round as they like, so only most of their tokens must be as good as a kept one.
            good = batch.rows.gather(1, tokens) >= batch.rows.gather(1, order.gather(1, most - 1))
            assert (~good).sum() <= 1 + batch.count // 100, "tokens that the filters drop were drawn"
            return
        assert (ranks < most).all(), "a token that the filters drop was drawn"
        # Under the right law, a random point within each drawn token's share of the mass is uniform.
        points = (mass.gather(1, ranks) - weight * torch.rand_like(weight)) / mass.gather(1, most - 1)
        assert abs(points.mean() - 0.5) < 0.01 + 6 / math.sqrt(12 * batch.count), "the draws follow another law"
        if logprobs == "raw":
            low = high = batch.rows.double().log_softmax(1).gather(1, tokens)
        elif logprobs:
            low, high = ((weight / mass.gather(1, kept - 1)).log() for kept in (most, fewest))
        if logprobs:
            assert ((result[1][:, None] > low - 1e-3) & (result[1][:, None] < high + 1e-3)).all(), "wrong logprobs"

    peers = {
        ranking + picking: functools.partial(peer, rank, pick)
        for ranking, rank in batch.rankings().items()
        for picking, pick in (("exponential race", by_race), ("torch.cumsum", by_search))
    }
    if not logprobs and batch.filters.keys() <= {"temperature"}:
        if logits:
            peers["Gumbel-max"] = gumbel_max
        if numpy_holds(draw, batch.rows.dtype):
            peers["NumPy"] = in_numpy(with_numpy)
    function = ks.sample_logits if logits else ks.sample
    return Job((batch.rows,), lambda rows: function(rows, **batch.filters, **options, seed=seed), peers, check)


def filtering(draw, logits):
    batch, dropped = Rows(draw, logits), -math.inf if logits else 0.0
    cuts = batch.filters.keys() & {"top_p", "min_p"} or torch.is_tensor(batch.filters.get("top_k"))

    def peer(rank, rows):
        values, order = rank(rows)
        if logits:
            kept = batch.scaled(values).to(torch.float32, copy=not batch.filters)
            kept = kept.where(batch.weights(values) > 0, dropped) if cuts else kept
        else:
            weights = batch.weights(values)
            kept = weights / weights.sum(1, keepdim=True)
        return kept if order is None else torch.full_like(rows, dropped, dtype=torch.float32).scatter_(1, order, kept)

    def check(result, ours):
        order, weights, fewest, most = batch.truth(1e-4 if ours else 1e-2)
        counts = (result > dropped).sum(1, keepdim=True)
        assert (counts <= most).all(), "too many tokens are kept"
        if ours:
            # A token that weighs less than 2^-38 of the largest may be dropped.
            assert (counts >= fewest.minimum((weights > 1e-10).sum(1, keepdim=True))).all(), "too few tokens are kept"
            kept = torch.arange(batch.vocab, device=order.device) < counts
            values = batch.scaled(batch.rows).gather(1, order) if logits else weights / (weights * kept).sum(1)[:, None]
            expected = values.float().where(kept, dropped)
            assert torch.allclose(result.gather(1, order), expected, rtol=1e-3, atol=1e-9), "wrong values"

    peers = {f"{name}masks": functools.partial(peer, rank) for name, rank in batch.rankings().items()}
    function = ks.filter_logits if logits else ks.filter_probs
    return Job((batch.rows,), lambda rows: function(rows, **batch.filters), peers, check)


def serving(draw):
    """A mask, a bias and penalties before the draw, and perhaps the top logprobs after it."""
    batch = Rows(draw, logits=True)
    shape, device = batch.rows.shape, draw.device
    allowed = torch.rand(shape, device=device) < draw.choice("allowed", (0.05, 0.5, 1))
    allowed[:, 0] = True
    counts = (torch.rand(shape, device=device) < draw.choice("counted", (0.001, 0.01, 0.1))).int()
    ids = torch.randperm(batch.vocab, device=device)[: draw.log("biases", 1, 300)].repeat(batch.count, 1)
    biases, top = torch.randn(ids.shape, device=device), draw.choice("top_logprobs", (None, 1, 20))
    top = top and min(top, batch.vocab)

    def edited(rows, allowed, counts):
        x = rows.float().scatter_add(1, ids, biases).masked_fill_(~allowed, -math.inf)
        return x.where(counts == 0, torch.where(x > 0, x / 2, x * 2) - 0.25 * counts)

    def raw(rows, allowed):
        return rows.masked_fill(~allowed, -math.inf).log_softmax(1, dtype=torch.float32)

    def ours(rows, allowed, counts):
        edits = {"allowed": allowed, "bias": ks.Bias(ids, biases), "penalties": ks.Penalties(counts, None, 2.0, 0.25)}
        return ks.sample_logits(rows, **batch.filters, **edits, top_logprobs=top, seed=1)

    def peer(rank, rows, allowed, counts):
        tokens = batch.draw(rank, edited(rows, allowed, counts))
        if not top:
            return tokens
        logprobs = raw(rows, allowed)
        drawn = logprobs.gather(1, tokens[:, None])
        return tokens, drawn, (logprobs >= drawn).sum(1), *logprobs.topk(top)[::-1]

    def check(result, ours):
        tokens = result[0] if top else result
        if ours:
            expected = ks.sample_logits(edited(batch.rows, allowed, counts), **batch.filters, seed=1)
            assert torch.equal(tokens, expected), "the tokens are not those of the edited rows"
        assert allowed.gather(1, tokens[:, None]).all(), "a token that is not allowed was drawn"
        if top:
            assert torch.allclose(result[4], raw(batch.rows, allowed).topk(top).values, atol=1e-3), "wrong top logprobs"

    peers = {f"{name}masks": functools.partial(peer, rank) for name, rank in batch.rankings().items()}
    return Job((batch.rows, allowed, counts), ours, peers, check)


def verify_drafts(draw):
    """Each request has one row of logits for all its positions, and drafts from that row with some noise."""
    n = draw.choice("drafts", (1, 3, 7))
    batch, is_drafted = Rows(draw, logits=True, copies=n + 1), draw.flag("draft_logits")
    logits = batch.rows[:, None].repeat(1, n + 1, 1)
    drafted = batch.scaled(batch.rows)[:, None] + torch.randn(batch.count, n, batch.vocab, device=draw.device)
    drafts = ks.sample_logits(drafted, seed=2)
    inputs = logits, drafts, drafted.to(logits.dtype) if is_drafted else None

    def peer(rank, logits, drafts, drafted):
        values, order = rank(logits)
        weights = batch.weights(values)
        p = weights if order is None else weights.new_zeros(logits.shape).scatter_(-1, order, weights)
        if drafted is None:
            tokens = by_race(p)[..., 0]
            accepted = tokens[:, :n] == drafts
        else:
            p, q = p / p.sum(-1, keepdim=True), drafted.softmax(-1, dtype=torch.float32)
            ratios = p[:, :n].gather(-1, drafts[..., None]) / q.gather(-1, drafts[..., None])
            accepted = torch.rand_like(ratios[..., 0]) < ratios[..., 0]
            p[:, :n].sub_(q).clamp_(min=0)
            tokens = by_race(p)[..., 0]
            tokens[:, :n] = drafts.where(accepted, tokens[:, :n])
        lengths = accepted.cumprod(1).sum(1) + 1
        return tokens.where(torch.arange(n + 1, device=draw.device) < lengths[:, None], -1), lengths

    def check(result, ours):
        (tokens, lengths), positions = result, torch.arange(n + 1, device=draw.device)
        assert torch.equal(tokens >= 0, positions < lengths[:, None]) and (lengths > 0).all(), "wrong lengths"
        assert ((tokens[:, :n] == drafts) | (positions[1:] >= lengths[:, None])).all(), "a draft was changed"
        if ours:
            kept = ks.filter_logits(batch.rows, **batch.filters).gather(1, tokens.where(tokens >= 0, tokens[:, :1]))
            assert kept.isfinite().all(), "a token that the filters drop was accepted"

    def ours(logits, drafts, drafted):
        return ks.verify_drafts(logits, drafts, **batch.filters, draft_logits=drafted, seed=1)

    peers = {f"{name}masks": functools.partial(peer, rank) for name, rank in batch.rankings().items()}
    return Job(inputs, ours, peers, check)


def sample(draw):
    return drawing(draw, logits=False)


def sample_logits(draw):
    return drawing(draw, logits=True)


def filter_probs(draw):
    return filtering(draw, logits=False)


def filter_logits(draw):
    return filtering(draw, logits=True)


OPERATIONS = (*[sample] * 2, *[sample_logits] * 4, filter_probs, filter_logits, serving, verify_drafts)
