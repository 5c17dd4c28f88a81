"""`save` and `load`."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keysift.errors import FormatError
from keysift.storage import snapshot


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
        target = as_path(path)
        if os.path.basename(os.fsdecode(path)) in ("", "."):
            raise IsADirectoryError(f"path must name a file, but {os.fsdecode(path)!r} names a folder")
        write(snapshot.take(c), target)


def write(taken: snapshot.Snapshot, target: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    tensors, metadata = snapshot.to_tensors(taken)
    with replacing(target) as temporary:
        try:
            save_file(tensors, temporary, metadata)
        except SafetensorError as error:
            raise OSError(f"could not write {target}: {error}") from error


def load(path: str | os.PathLike[str], *, device: Any = None) -> Any:
    """Read a container that `save` wrote, in the library that saved it, on the CPU or `device`. Waits for the GPU.

    Raises `FormatError` for a damaged, foreign or newer file. No code from the file is run.

    >>> m = ks.load("counts.safetensors", device="cuda")  # doctest: +SKIP
    """
    from safetensors import SafetensorError, __version__, safe_open

    source, device = as_path(path), "cpu" if device is None else device
    if source.is_dir():
        from keysift.storage import folders

        return folders.load_whole(source, device)
    _refuse_special(source)
    source.open("rb").close()  # Raises the usual errors for a missing or unreadable file.
    # A mapped file would stay in memory beside its copy.
    unmapped: dict[str, Any] = {"backend": "pread"} if [*map(int, __version__.split(".")[:2])] >= [0, 8] else {}
    try:
        with safe_open(source, "numpy", **unmapped) as file:
            metadata = file.metadata() or {}
            snapshot.parse_header(metadata.get("keysift"), str(source))
            with snapshot.reading(str(source)):
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except SafetensorError as error:
        raise FormatError(f"{source} is truncated, or not a safetensors file: {error}") from error
    return snapshot.from_tensors(tensors, metadata, device, str(source))


def as_path(path: Any) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"path must be a string or a Path, got {type(path).__name__}")
    return Path(os.fsdecode(path))


def _refuse_special(path: Path) -> None:
    """A pipe or a device can be neither replaced nor read out of order."""
    with contextlib.suppress(FileNotFoundError):
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(f"path must name a file, but {path} is a folder")
        if not stat.S_ISREG(mode):
            raise OSError(f"path must name a regular file, but {path} is a pipe or a device; use pickle for streams")


def sync_folder(folder: Path) -> None:
    """Puts a folder's entries on disk, where that can be done: Windows and some file systems refuse."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file that takes the place of `path`, and its permissions, once it is whole and on disk."""
    _refuse_special(path)
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    # A name may have 255 bytes, and a character takes up to four.
    temporary = target.with_name(f".{target.name[:24]}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        temporary.touch()
        if target.exists():
            shutil.copymode(target, temporary)
        mode = temporary.stat().st_mode
        yield temporary
        temporary.chmod(mode | 0o600)
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)
        os.replace(temporary, target)
        sync_folder(target.parent)
    finally:
        temporary.unlink(missing_ok=True)
