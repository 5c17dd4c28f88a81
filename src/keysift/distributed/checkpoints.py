"""Loads a checkpoint under any number of ranks. `storage/folders.py` has the format."""

from __future__ import annotations

import os
from typing import Any

from keysift.backends import backend_on
from keysift.core.dtypes import INT64
from keysift.distributed.communicator import Communicator
from keysift.distributed.hash_map import ShardedHashMap
from keysift.distributed.indexer import ShardedIndexer
from keysift.storage import disk, folders


def load(path: str | os.PathLike[str], group: Any = None, device: Any = None) -> ShardedHashMap | ShardedIndexer:
    """Open a folder that `keysift.save` wrote, under any number of ranks. Collective; waits for the GPU.

    Every rank must see the folder. Entries go to `device`; by default the CPU, or this rank's GPU in an NCCL group.

    >>> ix = ks.distributed.load("checkpoints/ids")  # doctest: +SKIP
    """
    comm = Communicator(group)
    with comm.step("load"):
        folder = disk.as_path(path)
        manifest = folders.read_manifest(folder)
        backend = backend_on("torch", device or comm.default_device() or "cpu")
    layout, container = manifest.layout, None
    if manifest.container == "Indexer":
        container = ShardedIndexer(
            group, key_dtype=layout["key_dtype"], key_shape=layout["key_shape"], device=backend.device
        )
    loaded = ShardedHashMap(group, **layout, device=backend.device) if container is None else container

    for first in range(0, len(manifest.pieces), comm.size):
        with comm.step("read"):
            keys = backend.empty((0, *layout["key_shape"]), layout["key_dtype"] or INT64)
            values = backend.empty((0, *(layout["value_shape"] or ())), layout["value_dtype"] or INT64)
            for piece in manifest.pieces[first + comm.rank : first + comm.rank + 1]:
                keys, values = folders.read_piece(folder, manifest, piece, backend.device)
        loaded._restore_entries(keys, values)
    folders.require_count(folder, manifest, len(loaded))
    if container is not None:
        folders.require_count(folder, manifest, len(container._by_id))
    if manifest.frozen:
        loaded.freeze()
    return loaded
