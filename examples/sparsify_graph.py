"""Keeps each node's best k edges.

An edge's score is its weight, if the file has a third column. Otherwise it is the degree of its target, which keeps
the paths that lead to hubs.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from edge_list import read_edges

import keysift as ks


def sparsify(sources, targets, weights, k):
    """The nodes' raw ids, the mask of the edges to keep, and each node's best edges."""
    nodes, ends, degrees = ks.unique(np.stack([sources, targets], 1), return_inverse=True, return_counts=True)
    scores = degrees[ends[:, 1]] if weights is None else weights
    keep = ks.group_topk_mask(ends[:, 0], scores, k, len(nodes))
    # A row is padded to k, so list no more than a line can show.
    return nodes, keep, ks.group_topk(ends[:, 0], scores, min(k, 5), len(nodes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("edge_file", type=Path, help="a line per edge: source id, target id and perhaps a weight")
    parser.add_argument("-k", type=int, default=4, help="edges to keep for each source (default: %(default)s)")
    parser.add_argument("--output", type=Path, help="a new file for the kept edges")
    options = parser.parse_args()
    if options.k < 0:
        parser.error(f"-k must be 0 or more, got {options.k}")
    try:
        sources, targets, weights = read_edges(options.edge_file)
    except (OSError, ValueError) as error:
        sys.exit(f"{options.edge_file}: {getattr(error, 'strerror', error)}")

    nodes, keep, best = sparsify(sources, targets, weights, options.k)
    print(f"{len(nodes):,} nodes, {len(keep):,} edges; kept {keep.sum():,}, at most {options.k} for each source")
    print(f"First sources and their best targets, by {'degree' if weights is None else 'weight'}:")
    valid = best.valid
    for node in np.flatnonzero(valid.any(1))[:5]:
        picks = zip(targets[best.indices[node, valid[node]]], best.values[node], strict=False)
        print(f"  {nodes[node]} -> " + ", ".join(f"{target} ({score:g})" for target, score in picks))

    if options.output:
        columns = [column[keep].tolist() for column in (sources, targets, weights) if column is not None]
        try:
            with options.output.open("x") as file:
                file.writelines(" ".join(map(str, edge)) + "\n" for edge in zip(*columns, strict=True))
        except OSError as error:
            sys.exit(f"{options.output}: {error.strerror}")


if __name__ == "__main__":
    main()
