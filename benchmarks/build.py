"""Builds the peers' drivers with nvcc, several at a time, into the cache folder. It needs no GPU."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import cuco, drivers, harness, merging, selection, topk_peers


def every_driver() -> list[drivers.Driver]:
    """RAFT's warp sorts take longest to compile, so they come first."""
    for_topk = [driver for shape in selection.SHAPES for driver in topk_peers.drivers(shape)]
    distinct = dict.fromkeys([*cuco.DRIVERS.values(), drivers.PLAIN, merging.CUB, *for_topk])
    return sorted(distinct, key=lambda driver: "KS_WARP" not in driver.flags)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.build", description=__doc__)
    parser.add_argument("--arch", type=int, help="a compute capability, such as 90 for Hopper; default: this GPU's")
    parser.add_argument("--jobs", type=int, default=harness.threads(), metavar="N", help="default: %(default)s")
    options = parser.parse_args()
    if not options.arch and not torch.cuda.is_available():
        parser.error("there is no GPU here, so give --arch")
    arch = options.arch or drivers.gpu_arch()

    def build(driver: drivers.Driver) -> bool:
        try:
            print(f"{driver}: {driver.build(arch)}", flush=True)
        except harness.Absent as reason:
            print(f"{driver}: absent, as {reason}", flush=True)
        except RuntimeError as error:
            print(f"FAILED: {error}", flush=True)
            return False
        return True

    with ThreadPoolExecutor(options.jobs) as executor:
        return int(False in list(executor.map(build, every_driver())))


if __name__ == "__main__":
    sys.exit(main())
