"""Train a recommender on a stream whose 64-bit ids keep changing, with and without eviction.

The run that evicts is stopped halfway and resumed from its checkpoint, and it keeps a server current by sending only
the rows that changed.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import nn
from tqdm import tqdm

import keysift as ks

FEATURES = {"users": 400, "videos": 300}
"""This many ids of each feature are active at a time. Its table has room for twice as many."""
TASTES, DIM, BATCH, DRIFT, REPORTS = 4, 16, 1024, 8, 10


class Recommender(nn.Module):
    """An id gets a row once it has come twice. Until then its vector is zero."""

    def __init__(self, evict: str | None) -> None:
        super().__init__()
        self.tables = nn.ModuleDict()
        for seed, (name, active) in enumerate(FEATURES.items()):
            self.tables[name] = ks.nn.IdEmbedding(2 * active, DIM, sparse=True, seed=seed, evict=evict, min_count=2)

    def forward(self, ids: dict[str, torch.Tensor]) -> torch.Tensor:
        """Returns the logit of a click."""
        return (self.tables["users"](ids["users"]) * self.tables["videos"](ids["videos"])).sum(-1)


class Trainer:
    def __init__(self, evict: str | None, device: str) -> None:
        self.model = Recommender(evict).to(device)
        # A sparse optimizer changes only the rows that were used, so their usage tells a server what it lacks.
        self.optimizer = torch.optim.SparseAdam(self.model.parameters(), lr=0.1)
        for table in self.model.tables.values():
            table.track(self.optimizer)

    def step(self, ids: dict[str, torch.Tensor], clicked: torch.Tensor) -> torch.Tensor:
        """Returns the share of ids that already had a row, and the accuracy before learning from this batch."""
        hits = torch.cat([table.lookup.indexer.lookup(ids[name]) >= 0 for name, table in self.model.tables.items()])
        logits = self.model(ids)
        self.optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits, clicked.float()).backward()
        self.optimizer.step()
        return torch.stack([hits.float().mean(), ((logits > 0) == clicked).float().mean()])

    def save(self, path: Path) -> None:
        torch.save({"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}, path)

    def load(self, path: Path) -> None:
        checkpoint = torch.load(path)
        self.model.load_state_dict(checkpoint["model"])
        self.optimizer.load_state_dict(checkpoint["optimizer"])


class Replica:
    """A server's copy of one table. It remembers the id of each row, so that it can drop those that were evicted."""

    def __init__(self, device: str) -> None:
        self.vectors = ks.HashMap(key_dtype=torch.int64, value_dtype=torch.float32, value_shape=(DIM,), device=device)
        self.id_of_row = ks.HashMap(key_dtype=torch.int64, value_dtype=torch.int64, device=device)
        self.clock = 0

    def catch_up(self, table: ks.nn.IdEmbedding) -> int:
        """Takes the rows that were used since the last time, and returns their number."""
        indexer = table.lookup.indexer
        rows = torch.arange(len(indexer), device=indexer.device)
        rows = rows[indexer.usage(rows).last_used >= self.clock]
        ids, old = indexer.decode(rows), self.id_of_row.find(rows)
        self.vectors.erase(old.values, mask=old.found)
        self.vectors.insert(ids, table.weight.detach()[rows])
        self.id_of_row.insert(rows, ids)
        self.clock = int(indexer.clock)
        return len(rows)


def synthetic_clicks(step: int, device: str) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """A user clicks the videos of one taste. In each step a few users and videos arrive, and as many leave."""
    random = torch.Generator().manual_seed(step)
    numbers = {name: DRIFT * step + torch.randint(n, (BATCH,), generator=random) for name, n in FEATURES.items()}
    clicked = numbers["users"] % TASTES == numbers["videos"] % TASTES
    return {name: (number * 0x2545F4914F6CDD1D).to(device) for name, number in numbers.items()}, clicked.to(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    steps, device = options.steps, options.device
    if steps < 1:
        parser.error(f"--steps must be 1 or more, got {steps}")

    evicting, fixed = Trainer("lru", device), Trainer(None, device)
    server, recent = {name: Replica(device) for name in FEATURES}, []
    print("      hit rate          accuracy\nstep  evicting  fixed   evicting  fixed   rows sent to the server")
    for step in tqdm(range(1, steps + 1), unit="step", leave=False, disable=None):
        batch = synthetic_clicks(step, device)
        recent.append(torch.stack([evicting.step(*batch), fixed.step(*batch)], 1))
        if step % max(1, steps // REPORTS) == 0 or step == steps:
            sent = sum(server[name].catch_up(table) for name, table in evicting.model.tables.items())
            figures = "".join(f"{ours:<10.1%}{theirs:<8.1%}" for ours, theirs in torch.stack(recent).mean(0).tolist())
            tqdm.write(f"{step:<6}{figures}{sent}")
            recent = []
        if step == steps // 2:
            with tempfile.TemporaryDirectory() as folder:
                evicting.save(Path(folder, "checkpoint.pt"))
                evicting = Trainer("lru", device)
                evicting.load(Path(folder, "checkpoint.pt"))
            tqdm.write("      (resumed from a checkpoint)")

    ids, clicked = synthetic_clicks(steps + 1, device)
    served = (server["users"].vectors.get(ids["users"], 0) * server["videos"].vectors.get(ids["videos"], 0)).sum(-1)
    difference = (served - evicting.model.eval()(ids)).abs().max().item()
    print(f"the server holds {sum(len(replica.vectors) for replica in server.values())} ids", end="; ")
    print(f"its accuracy is {((served > 0) == clicked).float().mean():.1%}, and its logits differ by {difference:g}")


if __name__ == "__main__":
    main()
