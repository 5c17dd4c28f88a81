"""What a family builds its cases from: seeded choices, and the description of a job."""

import contextlib
import importlib
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

MIN_SIZE = 1024


@dataclass(frozen=True)
class Case:
    family: str
    seed: int
    index: int
    device: str
    max_size: int

    def command(self) -> str:
        where = f"--device {self.device} --max-size {self.max_size}"
        return f"python -m benchmarks.sweep {self.family} --seed {self.seed} --case {self.index} {where}"


@dataclass
class Way:
    """One contestant's way to do a job."""

    call: Callable
    """Takes the job's inputs."""
    reset: Callable = lambda: None
    """Runs before each call, off the clock."""
    waits: bool = False
    """Whether the call waits for the GPU. Waits within PyTorch's own operations are found without this."""
    check: Callable | None = None
    """Replaces the job's check, for a result of another form."""


@dataclass
class Job:
    inputs: tuple[torch.Tensor | None, ...]
    ours: Way | Callable
    peers: dict[str, Way | Callable]
    check: Callable[[object, bool], None]
    """Takes a result, and whether it is ours. A peer may break ties and number its ids as it likes."""
    stateful: bool = False
    """Whether a call uses a container, so that a second call would find it changed or cached."""


@dataclass
class Draw:
    """A case's choices. Each name has a random stream of its own, so a new option leaves the other choices alone."""

    case: Case
    chosen: dict[str, object] = field(default_factory=dict)
    resources: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """Is closed when the case ends."""

    def __post_init__(self):
        self.device, self.max_size, self.on_cpu = self.case.device, self.case.max_size, self.case.device == "cpu"

    def job(self) -> Job:
        operations = importlib.import_module(f"benchmarks.sweep.{self.case.family}").OPERATIONS
        operation = self._stream("operation").choice(operations)
        self.note("operation", operation.__name__)
        torch.manual_seed(self._stream("data").getrandbits(63))
        return operation(self)

    def note(self, name, value):
        self.chosen[name] = value
        return value

    def choice(self, name, options):
        return self.note(name, self._stream(name).choice(options))

    def flag(self, name, chance=0.5) -> bool:
        return self.note(name, self._stream(name).random() < chance)

    def log(self, name, low, high) -> int:
        """Returns a log-uniform integer from `low` to `high`, or `low` if that is greater."""
        high = max(low, high)
        return self.note(name, min(high, int(low * math.pow((high + 1) / low, self._stream(name).random()))))

    def size(self, name, width=1) -> int:
        """Returns a number of items of `width` elements, which together lie within the sweep's sizes."""
        return self.log(name, max(1, min(MIN_SIZE, self.max_size // 8) // width), self.max_size // width)

    def width(self, name, most, chance) -> int:
        """Returns 1, or with the given chance a log-uniform width from 2 to `most`."""
        return self.log(name, 2, most) if self._stream(f"any {name}").random() < chance else 1

    def describe(self) -> str:
        words = [name if value is True else f"{name}={value}" for name, value in self.chosen.items() if _shown(value)]
        return ", ".join(words).replace("torch.", "").removeprefix("operation=")

    def _stream(self, name):
        return random.Random(f"{self.case.family} {self.case.seed} {self.case.index} {name}")


def _shown(value):
    return value is not False and value is not None
