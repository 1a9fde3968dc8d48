"""The tiles that `stridescope tune` found, stored per device and driver."""

import hashlib
import json
from pathlib import Path

import platformdirs

from stridescope.target import Tuning


def get_tuning_path(device_identity: str) -> Path:
    digest = hashlib.sha256(device_identity.encode()).hexdigest()[:16]
    return platformdirs.user_cache_path("stridescope") / "tiles" / f"{digest}.json"


def load_tuning(path: Path) -> Tuning:
    """Return an empty tuning if the file is missing or corrupt. A kernel ignores a tile that is not its candidate."""
    try:
        return Tuning({key: tuple(tile) for key, tile in json.loads(path.read_bytes()).items()})
    except (OSError, ValueError, TypeError, AttributeError):
        return Tuning()
