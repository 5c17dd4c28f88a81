"""The disk cache of compiled kernels. A missing, damaged or unwritable entry only costs a recompile."""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("KEYSIFT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "keysift")


def digest(*parts: object) -> str:
    """Returns a name for everything that a compiled kernel depends on."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def read(name: str) -> bytes | None:
    try:
        stored = (folder() / name).read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if checksum == hashlib.sha256(content).digest() else None


def write(name: str, content: bytes) -> None:
    temporary = folder() / f"{name}.{uuid.uuid4().hex}.tmp"
    try:
        temporary.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        temporary.write_bytes(hashlib.sha256(content).digest() + content)
        os.replace(temporary, temporary.with_name(name))
    except OSError:
        with contextlib.suppress(OSError):
            temporary.unlink()
