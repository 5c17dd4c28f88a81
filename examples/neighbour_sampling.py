"""Samples GraphSAGE minibatches: two hops of neighbours, relabelled to 0, 1, 2, ... through an Indexer.

Every array has a fixed shape, with -1 for "none", so on a GPU a whole minibatch is one CUDA graph. Edges count in both
directions. If the file has weights, neighbours are drawn in proportion to them.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from edge_list import read_edges

import keysift as ks


class Graph(NamedTuple):
    """The neighbours of node `n`, whose id in the file is `names[n]`, are `targets[row_ptr[n]:row_ptr[n + 1]]`."""

    names: torch.Tensor
    row_ptr: torch.Tensor
    targets: torch.Tensor
    weights: torch.Tensor | None


def build_graph(sources, targets, weights, device) -> Graph:
    names, ends = ks.unique(np.stack([sources, targets], 1), return_inverse=True)
    # An edge that is listed twice, or in both directions, counts once.
    edges, first = np.unique(np.stack([ends, ends[:, ::-1]], 1).reshape(-1, 2), axis=0, return_index=True)
    row_ptr = edges[:, 0].searchsorted(np.arange(len(names) + 1))
    arrays = names, row_ptr, edges[:, 1].copy(), None if weights is None else weights[first // 2]
    return Graph(*(None if array is None else torch.from_numpy(array).to(device) for array in arrays))


class Sampler:
    """Holds the latest minibatch.

    `nodes` lists its nodes by local id, the roots first. Row `i` of `hops[h]` has the local ids of the neighbours that
    hop `h` drew for local node `i`. Each hop draws for all the nodes found before it.
    """

    def __init__(self, graph: Graph, batch: int, fanouts: list[int], seed: int):
        self.graph, self.fanouts, self.seed, device = graph, fanouts, seed, graph.row_ptr.device
        self.roots = torch.full((batch,), -1, device=device)
        self.offset = torch.zeros((), dtype=torch.int64, device=device)
        sizes = [batch]
        for fanout in fanouts:
            sizes.append(min(sizes[-1] * (1 + fanout), max(len(graph.names), batch)))
        self.local_ids = [torch.arange(size, device=device) for size in sizes]
        self.indexer = ks.Indexer(sizes[-1], key_dtype=torch.int64, device=device, grow=False)
        self.step()  # Without roots this finds nothing, but compiles the kernels.
        self.advance = self.step
        if device.type == "cuda":
            recording = torch.cuda.CUDAGraph()
            with torch.cuda.device(device), torch.cuda.graph(recording):
                self.step()
            self.advance = recording.replay

    def found(self, ids):
        return torch.where(ids < self.indexer.size, self.indexer.decode(ids), -1)

    def step(self) -> None:
        graph, self.hops = self.graph, []
        self.indexer.clear()
        self.indexer.insert(self.roots, mask=self.roots >= 0)
        for fanout, ids in zip(self.fanouts, self.local_ids, strict=False):
            edges = ks.segment_sample(
                graph.row_ptr, fanout, rows=self.found(ids), weights=graph.weights, seed=self.seed, offset=self.offset
            )
            self.hops.append(self.indexer.insert(graph.targets[edges], mask=edges >= 0))
            self.offset += 1  # A replay reads it afresh, and so draws anew.
        self.nodes = self.found(self.local_ids[-1])

    def sample(self, roots) -> None:
        self.roots.fill_(-1)[: len(roots)] = roots
        self.advance()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, got {text}")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("edge_file", type=Path, help="a line per edge: source id, target id and perhaps a weight")
    parser.add_argument("--batch", type=positive, default=512, help="roots in a minibatch (default: %(default)s)")
    parser.add_argument("--fanouts", type=positive, nargs=2, default=[15, 10], help="draws a hop (default: 15 10)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; use --device cpu")
    try:
        graph = build_graph(*read_edges(options.edge_file), options.device)
    except (OSError, ValueError) as error:
        sys.exit(f"{options.edge_file}: {getattr(error, 'strerror', error)}")

    count = len(graph.names)
    sampler = Sampler(graph, min(options.batch, count), options.fanouts, options.seed)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(options.seed))
    batches, start = order.to(options.device).split(options.batch), time.perf_counter()
    totals = torch.zeros(3, dtype=torch.int64, device=options.device)
    for roots in batches:
        sampler.sample(roots)
        totals += torch.stack([(ids >= 0).sum() for ids in (sampler.nodes, *sampler.hops)])
    nodes, first, second = (total / len(batches) for total in totals.tolist())
    milliseconds = 1e3 * (time.perf_counter() - start) / len(batches)

    print(f"{count:,} nodes, {len(graph.targets):,} directed edges; {len(batches):,} minibatches on {options.device}")
    print(f"A minibatch has {nodes:,.0f} nodes and {first:,.0f} + {second:,.0f} edges; it takes {milliseconds:.2f} ms.")
    names, neighbours = graph.names[sampler.nodes], sampler.hops[0][0]
    print(f"In the last, node {names[0]} drew {names[neighbours[neighbours >= 0]].tolist()}.")


if __name__ == "__main__":
    main()
