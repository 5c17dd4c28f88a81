"""`save` and `load`."""

from __future__ import annotations

import os
from typing import Any

from keysift.storage import disk, folders, snapshot


def save(c: Any, path: str | os.PathLike[str]) -> None:
    """Write a container to one safetensors file. Waits for the GPU.

    A save that fails or is killed leaves the previous file whole. A sharded container writes a folder, on all ranks
    together.

    >>> import tempfile
    >>> ix = ks.Indexer()
    >>> ids = ix.insert([70, 10])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ks.save(ix, f"{folder}/ids.safetensors")
    ...     ks.load(f"{folder}/ids.safetensors").keys()
    array([70, 10])
    """
    if hasattr(c, "_save_shards"):
        c._save_shards(path)
    else:
        target = disk.as_path(path)
        if os.path.basename(os.fsdecode(path)) in ("", "."):
            raise IsADirectoryError(f"path must name a file, but {os.fsdecode(path)!r} names a folder")
        disk.write(snapshot.take(c), target)


def load(path: str | os.PathLike[str], *, device: Any = None) -> Any:
    """Read a container that `save` wrote, in the library that saved it, on the CPU or `device`. Waits for the GPU.

    A CuPy container loads on the current GPU, and as a NumPy one with `device="cpu"`.
    Raises `FormatError` for a damaged, foreign or newer file. No code from the file is run.

    >>> m = ks.load("counts.safetensors", device="cuda")  # doctest: +SKIP
    """
    source = disk.as_path(path)
    if source.is_dir():
        return folders.load_whole(source, "cpu" if device is None else device)
    return disk.read(source, device)
