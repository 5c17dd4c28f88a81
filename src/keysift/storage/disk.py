"""Reads and writes one safetensors file, so that a failed write leaves the previous one whole."""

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


def write(taken: snapshot.Snapshot, target: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    tensors, metadata = snapshot.to_tensors(taken)
    with replacing(target) as temporary:
        try:
            save_file(tensors, temporary, metadata)
        except SafetensorError as error:
            raise OSError(f"could not write {target}: {error}") from error


def read(source: Path, device: Any) -> Any:
    from safetensors import SafetensorError, __version__, safe_open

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
    """Yields a temporary file that takes the place of `path`, and its permissions, once it is whole and on disk."""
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
