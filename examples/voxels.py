"""Thin a point cloud to one mean point per voxel, and find each voxel's 27 neighbours, as a sparse convolution does."""

import argparse
import itertools
from pathlib import Path

import numpy as np
import torch

import keysift as ks

OFFSETS = list(itertools.product((-1, 0, 1), repeat=3))


def voxelize(points: torch.Tensor, size: float):
    """The occupied voxels `[v, 3]`, their means `[v, 3]`, and their neighbours' rows `[v, 27]`, -1 where empty."""
    cells = torch.floor(points / size).int()

    indexer = ks.Indexer(key_shape=(3,))  # A whole row of three coordinates is one key.
    indexer.insert(cells)
    voxels = indexer.keys()

    # One vector per voxel adds up the coordinates and, in a fourth column of ones, the count.
    totals = ks.HashMap(key_shape=(3,))
    totals.insert(cells, torch.nn.functional.pad(points, (0, 1), value=1), reduce="sum")
    sums, counts = totals.get(voxels).split(3, dim=1)

    neighbours = indexer.lookup(voxels[:, None] + torch.tensor(OFFSETS, dtype=torch.int32, device=points.device))
    return voxels, sums / counts, neighbours


def rough_sphere(count: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(count, 3))
    return directions / np.linalg.norm(directions, axis=1, keepdims=True) * rng.normal(1, 0.01, (count, 1))


def read_points(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        try:
            points = np.lib.format.read_array(file)
        except ValueError as error:
            raise ValueError(f"{path} is not an array of numbers saved by numpy.save ({error})") from error
    if points.ndim != 2 or points.shape[1] != 3 or not len(points) or points.dtype.kind not in "iuf":
        raise ValueError(f"{path} must hold one or more rows of x, y and z, got {points.dtype} {points.shape}")
    if not (finite := np.isfinite(points).all(axis=1)).all():
        raise ValueError(f"row {finite.argmin()} of {path} is not finite; drop such points first")
    return points.astype(np.float64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("npy_file", nargs="?", type=Path, help="points [n, 3]; default: a million on a rough sphere")
    parser.add_argument("--size", type=float, default=0.02, help="a voxel's edge; default: %(default)s")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    try:
        points = read_points(options.npy_file) if options.npy_file else rough_sphere(1_000_000)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not options.size > (least := np.abs(points).max() / 2**30):
        parser.error(f"--size must be more than {least:.3g} for int32 to number these voxels, got {options.size}")

    voxels, means, neighbours = voxelize(torch.from_numpy(points).to(options.device), options.size)
    print(f"{len(points):,} points in {len(voxels):,} voxels, on {options.device}")
    print(f"the first voxel is {voxels[0].tolist()}, with its mean at {means[0].cpu().numpy().round(4).tolist()}")
    print(f"on average {(neighbours >= 0).sum() / len(voxels):.1f} of a voxel's 27 neighbours are occupied")


if __name__ == "__main__":
    main()
