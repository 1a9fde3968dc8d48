"""The interfaces that an engine's package implements."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from importlib import import_module, util
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from stridescope.document import Document
from stridescope.errors import DeviceError

if TYPE_CHECKING:
    from stridescope.backends.engine import Engine


class BackendRunner(Protocol):
    """An engine's `runner` module."""

    def run_model(self, model: str | bytes, inputs: Mapping[str, Any], output_names: Collection[str]) -> dict[str, Any]:
        """Run inference once on the CPU, with the settings that give the engine's most accurate result.

        Args:
            model: The path of the model file, or its serialized content.
            inputs: Arrays by input name.
            output_names: The importer's names for the outputs, which are used where the engine has several names.

        Returns:
            Values by output name. The engine's exceptions propagate unchanged.
        """


class ProfileReader(Protocol):
    """An engine's `profile` module."""

    def read_profile(self, path: Path) -> Document:
        """Return the saved run as a document with one stage.

        Raises:
            InputError: The file is corrupt.
        """


class TimedProfileReader(Protocol):
    """The `profile` module of a format that has a `timing_signature`."""

    def read_profile(self, path: Path, timing_path: Path | None = None) -> Document:
        """Like `ProfileReader.read_profile`. It also raises InputError if `timing_path` is of another graph."""


class ModeledProfileReader(Protocol):
    """The `profile` module of a format that has `policies_by_device_kind`."""

    def read_device_kind(self, path: str | Path) -> str | None:
        """Return the `kind` of the run's device if the start of the file shows it. The rest is not read."""

    def translate_format_name(self, name: str) -> str:
        """Return Stridescope's name for one of the engine's memory formats, or `name` if there is none."""


@dataclass(frozen=True)
class ProfileFormat:
    """The file in which an engine saves the graph that it ran."""

    kind: str
    """The term for such a file in messages."""
    suffix: str
    signature: bytes | None
    """A pattern that matches the header of every such file, and of no model. None if the file is a model."""
    stage_name: str
    """The name of the document's only stage. Stored captures and JSON reports contain it, so it cannot change."""
    policies_by_device_kind: Mapping[str, str]
    """The policy whose rules model the engine on a kind of device. The names of its variants start with its name."""
    import_reader: Callable[[], ProfileReader]
    timing_signature: bytes | None = None
    """If the times are in a second, JSON file: a pattern that matches that file's header."""

    def read_document(self, path: Path, timing_path: Path | None) -> Document:
        if timing_path is None:
            return self.import_reader().read_profile(path)
        return cast(TimedProfileReader, self.import_reader()).read_profile(path, timing_path)

    def find_policy(self, path: str | Path) -> str | None:
        """Return the policy that models the engine on the device of the file at `path`."""
        if not self.policies_by_device_kind:
            return None
        device_kind = cast(ModeledProfileReader, self.import_reader()).read_device_kind(path)
        return self.policies_by_device_kind.get(device_kind or "")

    def translate_format_name(self, name: str) -> str:
        """Return Stridescope's name for a memory format of this format's documents."""
        if not self.policies_by_device_kind:
            return name
        return cast(ModeledProfileReader, self.import_reader()).translate_format_name(name)

    def is_modeled_by_policy(self, profile_report: Mapping[str, Any], model_report: Mapping[str, Any]) -> bool:
        """Return whether the policy of `model_report` models the engine on the device of `profile_report`."""
        device, options = profile_report["device"], model_report["options"]
        policy = self.policies_by_device_kind.get(device["kind"]) if device else None
        return bool(policy and options and options["policy"].startswith(policy))


@dataclass(frozen=True)
class Backend:
    name: str
    """Also the name of the engine's Python package."""
    title: str
    import_runner: Callable[[], BackendRunner]
    profile_format: ProfileFormat | None = None
    model_formats: tuple[str, ...] = ("onnx",)
    """The names of the file formats that the engine loads."""

    def require_installation(self) -> None:
        if util.find_spec(self.name) is None:
            raise DeviceError(f"{self.title} is not installed (pip install {self.name})")

    def import_engine(self) -> "Engine":
        """Return the package's `engine` module, or raise DeviceError if the engine is not installed."""
        self.require_installation()
        return cast("Engine", import_module(f"stridescope.backends.{self.name}.engine"))
