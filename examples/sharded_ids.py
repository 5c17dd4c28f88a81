"""Number and count raw ids across processes, and checkpoint the result.

    torchrun --nproc-per-node 2 examples/sharded_ids.py FOLDER

Run it again, with any number of processes, and it goes on from the checkpoint.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist

import keysift as ks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the checkpoint; all processes must see it")
    folder = parser.parse_args().folder
    if "RANK" not in os.environ:
        parser.error("start this with torchrun")

    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
    else:
        dist.init_process_group("gloo")

    ids = ks.distributed.load(folder) if (folder / "keysift.json").exists() else ks.distributed.ShardedIndexer()
    views, known = ks.distributed.ShardedHashMap(), len(ids)
    torch.manual_seed(known + dist.get_rank())
    for _ in range(5):
        raw = (torch.rand(10_000) ** -2).long() * 0x2545F4914F6CDD1D  # A few ids are hot, and most are rare.
        views.insert(ids.insert(raw), 1, reduce="sum")
    ks.save(ids, folder)

    # Every rank makes each call, also when only one prints.
    total, first, count = len(ids), ids.decode([0]).item(), views.get([0], default=0).item()
    if dist.get_rank() == 0:
        print(f"{known} ids before, {total} now, on {dist.get_world_size()} ranks")
        print(f"id 0 is {first}, seen {count} times in this run")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
