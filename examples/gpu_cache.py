"""Keep the busy rows of a large host array in a small one on the device, and write back those that are evicted."""

import argparse

import torch
from tqdm import tqdm

import keysift as ks


class CachedArray:
    """`fetch` brings rows of `host` into `cache`, where they may be changed. `flush` brings `host` up to date."""

    def __init__(self, host: torch.Tensor, capacity: int, device: str, evict: str = "lru") -> None:
        self.host = host
        self.cache = torch.empty((capacity, *host.shape[1:]), dtype=host.dtype, device=device)
        self.indexer = ks.Indexer(capacity, key_dtype=torch.int64, device=device, evict=evict)
        self.loaded = self.written_back = 0

    def fetch(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns where these rows are in `cache`, until the next fetch; -1 for any beyond what it holds at once."""
        places, new, evicted = self.indexer.insert(rows, return_new=True, return_evicted=True)
        leaving, arriving = evicted.keys[evicted.valid].cpu(), rows[new].cpu()
        self.host[leaving] = self.cache[places[evicted.valid]].cpu()
        self.cache[places[new]] = self.host[arriving].to(self.cache.device)
        self.loaded, self.written_back = self.loaded + len(arriving), self.written_back + len(leaving)
        return places

    def flush(self) -> None:
        rows = self.indexer.keys().cpu()
        self.host[rows] = self.cache[: len(rows)].cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the host array")
    parser.add_argument("--capacity", type=int, default=50_000, help="the rows on the device")
    parser.add_argument("--batch", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--evict", choices=["lru", "lfu"], default="lru")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if min(options.rows, options.batch, options.steps) < 1 or options.batch > options.capacity:
        parser.error("--rows, --batch and --steps must be 1 or more, and a batch must fit in --capacity")
    torch.manual_seed(0)

    array = CachedArray(torch.zeros(options.rows, 16), options.capacity, options.device, options.evict)
    visits, ones = torch.zeros(options.rows), torch.ones(options.batch, 16, device=options.device)
    for _ in tqdm(range(options.steps), unit="step", leave=False, disable=None):
        rows = (options.rows ** torch.rand(options.batch)).long() - 1  # A row's chance falls with its number.
        array.cache.index_add_(0, array.fetch(rows.to(options.device)), ones)
        visits.index_add_(0, rows, torch.ones(options.batch))
    array.flush()

    total = options.steps * options.batch
    print(f"{total:,} updates needed {array.loaded:,} loads and {array.written_back:,} write-backs")
    print(f"hit rate {1 - array.loaded / total:.1%}, with {options.capacity:,} of {options.rows:,} rows on the device")
    print(f"rows that differ from a run without the cache: {int((array.host != visits[:, None]).any(1).sum())}")


if __name__ == "__main__":
    main()
