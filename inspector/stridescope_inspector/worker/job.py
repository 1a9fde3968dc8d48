"""A job: the model, options and inputs that a request applies to."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stridescope.backends.registry import detect_profile_format
from stridescope.errors import InputError
from stridescope.options import InputSpec, Options
from stridescope.reports.recording import detect_recording_kind

type JobSource = Any
"""A path as a string, or a graph from `stridescope.Builder`, which is opaque outside the worker."""

DEFAULT_KERNEL_TIMEOUT_SECONDS = 20.0

type FileSignature = tuple[int, int] | None


def read_file_signature(path: str | None) -> FileSignature:
    """Return the file's modification time and size, or None if it does not exist."""
    try:
        status = os.stat(path or "")
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_size


@dataclass(frozen=True)
class Job:
    source: JobSource
    options: Options = field(default_factory=Options)
    input_spec: InputSpec = field(default_factory=InputSpec)
    run: bool = True
    revision: int = 0
    """Distinguishes successive loads of the source, whose content may change."""
    kernel_timeout_seconds: float = DEFAULT_KERNEL_TIMEOUT_SECONDS
    """A kernel that runs for longer is treated as hung."""
    sidecar_paths: tuple[str, ...] = ()
    """The files that overrides and edited kernels were read from."""
    file_signature: FileSignature = None
    """The signature of the source file at this revision."""
    output_path: Path | None = None
    """The file that the command will write. The worker rejects it if it holds some of the model's data."""
    loads_passes: bool = False
    """Whether the document has another engine's passes, which can take much longer to load than its final graph."""
    profile_path: str | None = None
    """The times of the source, which is then a graph that another engine saved."""

    @property
    def path(self) -> str | None:
        return self.source if isinstance(self.source, str) else None

    @property
    def recording_kind(self) -> str | None:
        """The term for the source if it is a finished run, such as "capture"; None if it is a model."""
        return detect_recording_kind(self.path) or ("saved run" if self.profile_path is not None else None)

    @property
    def takes_profile(self) -> bool:
        """Whether the source may be a graph whose times an engine saves in a second file."""
        profile_format = detect_profile_format(self.path, has_timing_file=True) if self.path else None
        return bool(profile_format and profile_format.timing_signature)

    @property
    def run_key(self) -> object:
        """Jobs with equal keys run the same plan on the same inputs."""
        return self.revision, self.options, self.input_spec

    @property
    def input_paths(self) -> tuple[str | None, ...]:
        """The files that no output may overwrite."""
        return self.path, self.profile_path, *self.input_spec.list_files(self.path), *self.sidecar_paths

    def iterate_all_input_paths(self) -> Iterator[str | None]:
        """Yield `input_paths`, then the model's external data files. Those require parsing the model."""
        yield from self.input_paths
        if self.path and not self.recording_kind:
            from stridescope.importers import iterate_model_files

            yield from iterate_model_files(self.path)

    def check_file_unchanged(self) -> None:
        """Call this before reading the file again, so that results never describe another model than the one shown."""
        if self.file_signature and read_file_signature(self.path) not in (None, self.file_signature):
            raise InputError(f"{self.path} has changed since it was opened; open it again")
