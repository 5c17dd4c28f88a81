"""Top-k, against `torch.topk`, sorts, and padding. Peers are told the longest row's length for nothing."""

import numpy as np
import torch

import keysift as ks
from benchmarks.sweep.cases import Job
from benchmarks.sweep.tensors import (
    DTYPES,
    PATTERNS,
    as_tensor,
    assert_equal,
    in_numpy,
    numpy_holds,
    plain,
    random_data,
    reverse,
    wide,
    worst,
)


def topk(draw):
    size, dtype, largest = draw.size("scores"), draw.choice("dtype", DTYPES), draw.flag("largest", 0.7)
    length = draw.log("length", 2, size)
    k, rows = draw.log("k", 1, length), draw.note("rows", size // length)
    scores = random_data((rows, length), dtype, draw.device, draw.choice("pattern", PATTERNS))

    in_order, index_dtype = not draw.flag("unsorted", 0.3), torch.int32 if draw.flag("int32", 0.3) else None

    def check(result, ours):
        values, indices = (each[:, :k] for each in wide(scores).sort(descending=largest, stable=True))
        found = result[0]
        if ours and not in_order:
            indices, order = indices.sort()
            values = values.gather(1, order)
        elif not in_order:
            found = wide(as_tensor(found)).sort(descending=largest).values
        assert_equal(found, values, "values")
        if ours:
            assert_equal(result[1], indices, "indices")

    def with_numpy(scores):
        keys = reverse(scores) if largest else scores
        best = np.argpartition(keys, k - 1)[:, :k]
        indices = np.take_along_axis(best, np.argsort(np.take_along_axis(keys, best, 1)), 1) if in_order else best
        return np.take_along_axis(scores, indices, 1), indices

    peers = {
        "torch.topk": lambda scores: plain(scores).topk(k, largest=largest, sorted=in_order),
        "torch.sort": lambda scores: [each[:, :k] for each in plain(scores).sort(descending=largest)],
    }
    if k == 1:
        peers["torch.max"] = lambda scores: (torch.max if largest else torch.min)(plain(scores), 1, keepdim=True)
    if numpy_holds(draw, dtype):
        peers["NumPy"] = in_numpy(with_numpy)
    options = {"largest": largest, "sorted": in_order, "index_dtype": index_dtype}
    return Job((scores,), lambda scores: ks.topk(scores, k, **options), peers, check)


def row_lengths(draw, size):
    mean = draw.log("mean length", 2, size)
    rows = draw.note("rows", size // mean)
    uniform = torch.rand(rows, dtype=torch.float64, device=draw.device)
    skew = draw.choice("lengths", ("equal", "uniform", "Pareto"))
    shares = {"equal": torch.ones_like(uniform), "uniform": 1 - uniform, "Pareto": (1 - uniform) ** (-1 / 1.2)}[skew]
    return (shares * (mean / shares.mean()) + 0.5).long()


class Ragged:
    """Rows of unequal length, given by `row_ptr` or by group ids, and the plain ways to select from them.

    Those ways hold scores as `[heads, edges]`.
    """

    def __init__(self, draw, grouped, masked):
        self.grouped, self.masked, self.largest = grouped, masked, draw.flag("largest", 0.7)
        self.heads, dtype = draw.width("heads", 16, 0.2), draw.choice("dtype", DTYPES)
        lengths = row_lengths(draw, max(2, draw.size("scores", self.heads)))
        self.rows, self.edges, self.longest = len(lengths), int(lengths.sum()), int(lengths.max())
        self.padded_size = self.rows * self.longest * self.heads
        room = self.longest if masked else draw.max_size // (self.rows * self.heads)
        self.k, self.row_k = draw.log("k", 1, min(self.longest, room)), None
        if masked and draw.flag("k for each row", 0.4):
            self.row_k = torch.randint(self.k + 1, (self.rows,), device=draw.device)
        scores = random_data((self.heads, self.edges), dtype, draw.device, draw.choice("pattern", PATTERNS))
        self.scores = plain(scores).T.contiguous().view(dtype) if self.heads > 1 else scores[0]
        layout = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        if grouped:
            layout = torch.repeat_interleave(lengths)
            layout = layout[torch.randperm(self.edges, device=draw.device)] if draw.flag("shuffled", 0.8) else layout
        self.layout = layout.to(draw.choice("ids", (torch.int32, torch.int64)))

    def by_sorting(self, layout, scores, row_k):
        scores = plain(scores).view(self.edges, -1).T.contiguous()
        positions = torch.arange(self.edges, dtype=layout.dtype, device=layout.device)
        groups = layout if self.grouped else torch.searchsorted(layout[1:], positions, right=True, out_int32=True)
        order = scores.sort(descending=self.largest, stable=True).indices
        groups, again = groups.int()[order].sort(stable=True)
        groups, order = groups[0], order.gather(1, again)
        row_ptr = self.starts(groups) if self.grouped else layout
        if self.masked:
            ranks = positions - row_ptr[groups]
            kept = ranks < (self.k if row_k is None else row_k[groups])
            return self.shaped(torch.empty_like(scores, dtype=torch.bool).scatter_(1, order, kept.expand_as(order)))
        slots, valid = self.slots(row_ptr, self.k)
        indices = order[:, slots]
        values = scores.gather(1, indices.flatten(1)).view_as(indices)
        return self.shaped(values.where(valid, worst(values.dtype, self.largest))), self.shaped(
            indices.where(valid, -1)
        )

    def by_padding(self, layout, scores, row_k):
        scores, row_ptr = plain(scores).view(self.edges, -1).T, layout
        if self.grouped:
            groups, order = layout.int().sort()
            scores, row_ptr = scores[:, order], self.starts(groups)
        if self.rows * self.longest == self.edges:
            padded = scores.view(-1, self.rows, self.longest)
        else:
            slots, valid = self.slots(row_ptr, self.longest)
            padded = scores[:, slots].where(valid, worst(scores.dtype, self.largest))
        values, indices = padded.topk(self.k, largest=self.largest, sorted=not self.masked or row_k is not None)
        indices = indices + row_ptr[:-1, None]
        valid = indices < row_ptr[1:, None]
        indices = order[indices.clamp(max=self.edges - 1)] if self.grouped else indices
        if not self.masked:
            return self.shaped(values), self.shaped(indices.where(valid, -1))
        if row_k is not None:
            valid = valid & (torch.arange(self.k, device=scores.device) < row_k[:, None])
        mask = torch.zeros(self.heads, self.edges + 1, dtype=torch.bool, device=scores.device)
        return self.shaped(mask.scatter_(1, indices.where(valid, self.edges).flatten(1), True)[:, :-1])

    def by_numpy(self, layout, scores, row_k):
        scores = scores.reshape(self.edges, -1).T
        lengths = np.bincount(layout, minlength=self.rows) if self.grouped else np.diff(layout)
        in_order, starts = np.repeat(np.arange(self.rows), lengths), lengths.cumsum() - lengths
        groups = np.broadcast_to(layout if self.grouped else in_order, scores.shape)
        order = np.lexsort((reverse(scores) if self.largest else scores, groups))
        if self.masked:
            mask = np.empty(scores.shape, bool)
            kept = np.arange(self.edges) - starts[in_order] < (self.k if row_k is None else row_k[in_order])
            np.put_along_axis(mask, order, kept[None], 1)
            return self.shaped(torch.from_numpy(mask))
        valid = np.arange(self.k) < lengths[:, None]
        indices = order[:, np.minimum(starts[:, None] + np.arange(self.k), self.edges - 1)]
        values = np.take_along_axis(scores[:, None], indices, 2)
        return [self.shaped(torch.from_numpy(each)) for each in (values, np.where(valid, indices, -1))]

    def starts(self, sorted_groups):
        rows = torch.arange(self.rows + 1, dtype=sorted_groups.dtype, device=sorted_groups.device)
        return torch.searchsorted(sorted_groups, rows)

    def slots(self, row_ptr, count):
        slots = row_ptr[:-1, None] + torch.arange(count, device=row_ptr.device)
        return slots.clamp(max=self.edges - 1), slots < row_ptr[1:, None]

    def shaped(self, result):
        return result.movedim(0, -1) if self.heads > 1 else result[0]

    def check(self, result, ours):
        scores = wide(self.scores)
        expected = self.by_sorting(self.layout, scores, self.row_k)
        if self.masked and ours:
            assert_equal(result, expected, "mask")
        elif self.masked:
            # A real score that equals the padding can lose to it.
            real = scores != worst(plain(self.scores).dtype, self.largest)
            assert_equal(scores[result & real].sort().values, scores[expected & real].sort().values, "kept scores")
        else:
            valid = expected[1] >= 0
            assert_equal(as_tensor(result[0])[valid], expected[0][valid], "values")
            if ours:
                assert_equal(result[1], expected[1], "indices")


def ragged(draw, function, grouped, masked):
    rows = Ragged(draw, grouped, masked)
    count = (rows.rows,) if grouped else ()

    def ours(layout, scores, row_k):
        return function(layout, scores, rows.k if row_k is None else row_k, *count, largest=rows.largest, check=False)

    peers = {"two of torch.sort": rows.by_sorting}
    if rows.padded_size <= min(2 * draw.max_size, 64 * rows.scores.numel()):
        peers["padding and torch.topk"] = rows.by_padding
    if numpy_holds(draw, rows.scores.dtype):
        peers["NumPy"] = in_numpy(rows.by_numpy)
    return Job((rows.layout, rows.scores, rows.row_k), ours, peers, rows.check)


def segment_topk(draw):
    return ragged(draw, ks.segment_topk, grouped=False, masked=False)


def segment_topk_mask(draw):
    return ragged(draw, ks.segment_topk_mask, grouped=False, masked=True)


def group_topk(draw):
    return ragged(draw, ks.group_topk, grouped=True, masked=False)


def group_topk_mask(draw):
    return ragged(draw, ks.group_topk_mask, grouped=True, masked=True)


def segment_sample(draw):
    """Without replacement, the plain way is a top-k of random keys."""
    lengths = row_lengths(draw, max(2, draw.size("edges")))
    row_ptr, edges = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), int(lengths.sum())
    k, replace = draw.log("k", 1, min(int(lengths.max()), draw.max_size // len(lengths))), draw.flag("replace", 0.3)
    weights = torch.rand(edges, device=draw.device) + 0.1 if draw.flag("weighted") else None

    def in_torch(row_ptr, weights):
        starts, ends = row_ptr[:-1, None], row_ptr[1:, None]
        if replace:
            shares = torch.rand(len(starts), k, dtype=torch.float64, device=draw.device)
            if weights is None:
                return (starts + (shares * (ends - starts)).long()).where(ends > starts, -1)
            sums = torch.nn.functional.pad(weights.cumsum(0, dtype=torch.float64), (1, 0))
            places = torch.searchsorted(sums, sums[starts] + shares * (sums[ends] - sums[starts]), right=True) - 1
            return places.clamp(starts, ends - 1).where(ends > starts, -1)
        keys = torch.empty(edges, device=draw.device).exponential_()
        order = (keys if weights is None else keys / weights).argsort()
        order = order[torch.searchsorted(row_ptr[1:], order, right=True, out_int32=True).argsort(stable=True)]
        slots = starts + torch.arange(k, device=draw.device)
        return order[slots.clamp(max=edges - 1)].where(slots < ends, -1)

    def check(result, ours):
        valid = (0 if replace else 1) * torch.arange(k, device=draw.device) < lengths[:, None]
        assert_equal((result >= row_ptr[:-1, None]) & (result < row_ptr[1:, None]), valid, "positions in their rows")
        assert (
            replace or ((result if ours else result.where(valid, edges).sort().values).diff() > 0)[valid[:, 1:]].all()
        )

    def ours(row_ptr, weights):
        return ks.segment_sample(row_ptr, k, weights=weights, replace=replace, seed=1, check=False)

    return Job((row_ptr, weights), ours, {"PyTorch": in_torch}, check)


OPERATIONS = (
    topk,
    topk,
    topk,
    segment_topk,
    segment_topk,
    segment_topk_mask,
    group_topk,
    group_topk_mask,
    segment_sample,
)
