"""A sharded container's checkpoint: a folder of pieces, and a manifest that names those that count.

A piece is a saved `HashMap`; an indexer's map keys to ids. Replacing the manifest commits a save.
"""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from keysift.backends import Array, backend_on
from keysift.core.dtypes import INT64
from keysift.errors import FormatError
from keysift.storage import disk, settings, snapshot

MANIFEST = "keysift.json"
PIECE_BYTES = 64 << 20
_LIBRARY = "torch"
"""The format says that every checkpoint holds PyTorch tensors."""
_PIECE = re.compile(r"piece-[0-9a-f]{12}-\d+-\d+\.safetensors")


class Manifest(NamedTuple):
    container: str
    layout: dict[str, Any]
    """The dtypes and shapes of the pieces, as `HashMap` takes them."""
    frozen: bool
    pieces: list[tuple[str, int]]
    """Lists each file's name and number of entries."""

    @property
    def count(self) -> int:  # type: ignore[override]
        return sum(count for _, count in self.pieces)


def write_pieces(folder: Path, label: str, table: Any) -> list[tuple[str, int]]:
    folder = folder.resolve()  # A link may name a folder that does not exist yet.
    folder.mkdir(exist_ok=True)
    disk.sync_folder(folder.parent)
    header, contents = snapshot.take(table)
    header["settings"].update(capacity=0, frozen=False)
    count = len(contents.get("keys", ()))
    length = max(1, PIECE_BYTES * count // max(1, sum(array.nbytes for array in contents.values())))
    pieces = []
    for number, start in enumerate(range(0, count, length)):
        name = f"piece-{label}-{number}.safetensors"
        part = {key: array[start : start + length] for key, array in contents.items()}
        disk.write(snapshot.Snapshot(header, part), folder / name)
        pieces.append((name, min(length, count - start)))
    return pieces


def commit(folder: Path, manifest: Manifest) -> None:
    """Makes a save the current one, and deletes the pieces of all others."""
    if absent := [name for name, _ in manifest.pieces if not (folder / name).exists()]:
        raise FileNotFoundError(f"all ranks must save to one shared folder, but {folder} lacks {absent[0]}")
    layout = {name: settings.encode(value) for name, value in manifest.layout.items()}
    version = snapshot.lowest_version(manifest.layout)
    content = {"version": version, "library": _LIBRARY, **manifest._asdict(), "layout": layout}
    with disk.replacing(folder / MANIFEST) as temporary:
        temporary.write_text(json.dumps(content, indent=1), encoding="utf-8")
    for stale in {path.name for path in folder.iterdir()} - {name for name, _ in manifest.pieces}:
        if _PIECE.fullmatch(stale):
            with contextlib.suppress(OSError):
                (folder / stale).unlink()


def read_manifest(folder: Path) -> Manifest:
    folder.stat()  # Raises the usual error for a missing one.
    if not (folder / MANIFEST).is_file():
        raise FormatError(f"{folder} is not a folder with a finished checkpoint: there is no {MANIFEST} in it")
    with snapshot.reading(str(folder / MANIFEST)):
        content = snapshot.parse_header((folder / MANIFEST).read_text(encoding="utf-8"), str(folder / MANIFEST))
        layout = {name: settings.decode(content["layout"][name], _LIBRARY) for name in _LAYOUT}
        snapshot.CLASSES["HashMap"](**layout)
        pieces = [(name, int(count)) for name, count in content["pieces"]]
        if not all(_PIECE.fullmatch(name) for name, _ in pieces):
            raise ValueError("it names a file that is no piece")
        numbers_keys = layout["value_dtype"] is INT64 and layout["value_shape"] == ()
        if content["container"] != "HashMap" and not (content["container"] == "Indexer" and numbers_keys):
            raise ValueError(f"no sharded {content['container']} has the layout {layout}")
        return Manifest(content["container"], layout, bool(content["frozen"]), pieces)


_LAYOUT = "key_dtype", "key_shape", "value_dtype", "value_shape"


def read_piece(folder: Path, manifest: Manifest, piece: tuple[str, int], device: Any) -> tuple[Array, Array]:
    name, count = piece
    if not (folder / name).is_file():
        raise FormatError(f"{folder} is damaged: {name} is missing")
    header, contents = snapshot.take(disk.read(folder / name, device))
    with snapshot.reading(str(folder / name)):
        keys, values = contents["keys"], contents["values"]
        layout = {key: settings.decode(header["settings"][key], _LIBRARY) for key in _LAYOUT}
        if len(keys) != count or layout != manifest.layout:
            raise ValueError(f"it should hold {count} entries of {manifest.layout}, not {len(keys)} of {layout}")
        if manifest.container == "Indexer" and not 0 <= values.min() <= values.max() < manifest.count:
            raise ValueError(f"its ids are not all below {manifest.count}")
    return keys, values


def require_count(folder: Path, manifest: Manifest, distinct: int) -> None:
    if distinct != manifest.count:
        raise FormatError(f"{folder} is damaged: of its {manifest.count} entries only {distinct} are distinct")


def load_whole(folder: Path, device: Any) -> Any:
    """Returns the checkpoint as one plain container."""
    manifest, backend = read_manifest(folder), backend_on(_LIBRARY, device)
    whole = snapshot.CLASSES["HashMap"](**manifest.layout, device=backend.device)
    for piece in manifest.pieces:
        whole.insert(*read_piece(folder, manifest, piece, backend.device))
    require_count(folder, manifest, len(whole))
    loaded: Any = whole
    if manifest.container == "Indexer":
        layout, indexer = manifest.layout, snapshot.CLASSES["Indexer"]
        loaded = indexer(key_dtype=layout["key_dtype"], key_shape=layout["key_shape"], device=backend.device)
        if manifest.count:
            keys, ids = whole.items()
            require_count(folder, manifest, len(ids.unique()))
            loaded.insert(backend.select(keys, backend.argsort(ids)))
    if manifest.frozen:
        loaded.freeze()
    return loaded
