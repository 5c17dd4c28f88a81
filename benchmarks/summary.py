"""Groups the cases of a results file into jobs, and sets each against the fastest peer of each of its cases."""

import re
import statistics
from typing import NamedTuple

from benchmarks.results import OURS, peers_of

# A job is its label, its family, and a pattern for its cases' whole names.
JOBS = {
    "cuda": [
        ("hash get", "hashing", r"get 1e\d, .*"),
        ("hash insert, last wins, 4-byte values", "hashing", r"insert 1e\d distinct, .* → int32, last"),
        ("hash insert, last wins, 8-byte values", "hashing", r"insert 1e\d distinct, .* → int64, last"),
        ("hash insert, first wins", "hashing", r"insert 1e\d distinct, .*, first"),
        ("hash insert in 100 batches", "hashing", r"insert 1e\d in 100 batches, .*"),
        ("hash erase", "hashing", r"erase .*"),
        ("16-bit sums and vector maxima by key", "hashing", r"(sum|max) .*"),
        ("keys to ids, presized", "indexing", r"Indexer.insert .*"),
        ("unique (wall time)", "indexing", r"unique .*"),
        ("merge, keys only", "merging", r"merge .*, keys only"),
        ("merge with an index", "merging", r"merge .*, int32 index"),
        ("merge with values", "merging", r"merge_by_key .*"),
        ("queue, push and pop a batch", "queueing", r"push \+ pop .*, 1e7 held"),
        ("queue, one long push", "queueing", r"one push .*|push 1e7 at once.*"),
        ("top-k, sparse attention, sorted", "selection", r"topk, long rows, .*"),
        ("top-k, sparse attention, any order", "selection", r"topk in any order, .*"),
        ("top-k, small k of long rows", "selection", r"topk, small k, .*"),
        ("top-k, short rows", "selection", r"topk, short rows, .*|segment_topk, \dM Poisson.*"),
        ("top-k, rows of very unequal length", "selection", r"segment_topk, (2M Pareto|32,768 rows).*"),
        ("top-k of a whole row", "selection", r"topk, a whole row, .*"),
        ("uniform neighbour sampling", "selection", r"segment_sample, 15 of each of 1M .*"),
        ("sample, top-k and top-p", "sampling", r"probs, (mixed )?k.*"),
        ("sample, top-p alone or no filter", "sampling", r"(flat |equal )?probs, (p=|no filter).*"),
        ("sample from logits", "sampling", r"\w+ logits, .*"),
        ("sample, small vocabularies", "sampling", r"small vocabulary, .*"),
        ("a server's sampler stage", "serving", r"(filters|and) .*"),
        ("verify speculative drafts", "serving", r"verify .*"),
        ("JAX merge (wall time)", "jax", r"merge.*"),
        ("JAX queue and hash steps (wall time)", "jax", r".*, 1e7 held"),
        ("JAX vmap (wall time)", "jax", r"vmap of (topk|sample_logits), .*"),
    ],
    "cpu": [
        ("CPU, all threads: keys to ids", "indexing", r"(Indexer\(\).insert|lookup) 4M[^,]*"),
        ("CPU, one thread: unique", "indexing", r"unique .*, one thread"),
        ("CPU, one thread: keys to ids", "indexing", r"Indexer\(\).insert .*, one thread"),
        ("CPU, one thread: LRU eviction", "eviction", r"LRU .*"),
        ("CPU, one thread: merge", "merging", r".*, one thread"),
        ("CPU, one thread: queue", "queueing", r".*, one thread"),
        ("CPU, one thread: top-k", "selection", r".*, one thread"),
        ("CPU, one thread: sample", "sampling", r".*, one thread"),
        ("CPU, calls on 1,000 elements", "overheads", r"NumPy .*"),
    ],
}


class Job(NamedTuple):
    label: str
    ratios: list[float]
    """The fastest peer's time over ours, for each case."""
    peers: str
    """The peers that were fastest most often."""

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.ratios)

    @property
    def span(self) -> str:
        least, greatest = times(min(self.ratios)), times(max(self.ratios))
        return least if least == greatest else f"{least[:-1]} to {greatest}"


def times(ratio: float) -> str:
    return f"{ratio:,.0f}×" if ratio >= 9.95 else f"{ratio:.1f}×" if ratio >= 2 else f"{ratio:.{2 + (ratio < 0.02)}f}×"


def jobs(results: dict) -> list[Job]:
    """Returns the jobs that have a case with a peer."""
    found = []
    for device, rows in JOBS.items():
        for label, family, pattern in rows:
            ratios, fastest = [], []
            for case in results["cases"]:
                matches = (case["family"], case["device"]) == (family, device) and re.fullmatch(pattern, case["name"])
                if matches and (peers := peers_of(case)):
                    fastest.append(min(peers, key=peers.get))
                    ratios.append(peers[fastest[-1]] / case["times"][OURS])
            if ratios:
                names = sorted(dict.fromkeys(fastest), key=fastest.count, reverse=True)
                found.append(Job(label, ratios, ", ".join(names[:2]) + ", …" * (len(names) > 2)))
    return found
