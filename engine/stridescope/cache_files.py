"""Files in the user's cache directory. One that is corrupt or cannot be written costs only time."""

import hashlib
from contextlib import suppress
from pathlib import Path

import platformdirs

from stridescope.errors import InputError
from stridescope.files import write_bytes

_DIGEST_BYTES = hashlib.sha256().digest_size


def get_cache_path(directory_name: str, key: str) -> Path:
    return platformdirs.user_cache_path("stridescope") / directory_name / hashlib.sha256(key.encode()).hexdigest()


def read_cache_file(path: Path) -> bytes | None:
    """Return the data that `write_cache_file` stored, or None if it is missing or corrupt."""
    with suppress(OSError):
        contents = path.read_bytes()
        if hashlib.sha256(data := contents[_DIGEST_BYTES:]).digest() == contents[:_DIGEST_BYTES]:
            return data
    return None


def write_cache_file(path: Path, data: bytes) -> None:
    """Write the SHA-256 digest of `data`, and then `data`."""
    with suppress(OSError, InputError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, hashlib.sha256(data).digest() + data)
