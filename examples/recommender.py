"""Train a recommender on raw 64-bit ids, admitting an item once it is frequent; checkpoint it, reload it and serve."""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import nn

import keysift as ks

USERS, ITEMS, TASTES, ADMIT_AT = 300, 2000, 4, 3


class Tower(nn.Module):
    """Raw ids to vectors. Unknown ids share the last row, which stays zero."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.lookup = ks.nn.IdLookup(capacity)
        self.embedding = nn.Embedding(capacity + 1, 16, padding_idx=capacity)
        self.embedding.weight.data *= 0.1

    def forward(self, ids: torch.Tensor, admit: torch.Tensor | None = None) -> torch.Tensor:
        return self.embedding(self.lookup(ids, admit))


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = Tower(USERS), Tower(ITEMS // 2)

    def forward(self, users: torch.Tensor, items: torch.Tensor, admit: torch.Tensor | None = None) -> torch.Tensor:
        """The logit of a click."""
        return (self.users(users) * self.items(items, admit)).sum(-1)


def synthetic_clicks(count: int, device: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A user clicks the items of one taste. A few items get most of the views."""
    users = torch.randint(USERS, (count,))
    items = torch.multinomial(torch.arange(1.0, ITEMS + 1) ** -1.5, count, replacement=True)
    clicked = (users % TASTES == items % TASTES).float()
    scramble = 0x2545F4914F6CDD1D
    return (users * scramble).to(device), (items * scramble).to(device), clicked.to(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    torch.manual_seed(0)

    model, views = Recommender().to(options.device), ks.HashMap()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for step in range(1, options.steps + 1):
        users, items, clicked = synthetic_clicks(512, options.device)
        views.insert(items, 1, reduce="sum")
        logits = model(users, items, admit=views.get(items) >= ADMIT_AT)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, clicked)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    with tempfile.TemporaryDirectory() as folder:
        torch.save({"model": model.state_dict(), "views": views}, Path(folder, "checkpoint.pt"))
        checkpoint = torch.load(Path(folder, "checkpoint.pt"))
    served = Recommender().to(options.device).eval()
    served.load_state_dict(checkpoint["model"])
    print(f"reloaded: {int(checkpoint['model']['items.lookup.count'])} of {len(checkpoint['views'])} items admitted")

    with torch.inference_mode():
        users, items, clicked = synthetic_clicks(4096, options.device)
        print(f"accuracy: {((served(users, items) > 0) == clicked).float().mean():.3f}")
        print(f"chance of a click on an unknown item: {served(users[:1], items[:1] + 1).sigmoid().item():.2f}")


if __name__ == "__main__":
    main()
