"""The interface through which another engine is inspected live. A package implements it in its `engine` module."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from stridescope.backends.graph import EngineGraph, EnginePass
from stridescope.backends.source import SourceModel
from stridescope.document import DeviceRecord
from stridescope.ir.types import Array
from stridescope.options import Options

type Arrays = Mapping[str, Array]


class EngineValue(NamedTuple):
    logical: Array
    """In the `shape` of its `EngineTensor`."""
    buffer: Array | None = None
    """The elements in memory order, padding included. None if the engine does not expose them."""
    caveat: str | None = None
    """Set if reading the value changed the engine's plan, which the sentence describes."""
    quantization_step: Array | None = None
    """For the float result of a quantizer, the distance between its levels."""


def convert_to_signed(levels: Array) -> Array:
    """Return the i8 levels that an engine stores as the u8 `levels`, offset by 128."""
    return (levels ^ 0x80).view("int8")


class EngineModel(Protocol):
    """A model that an engine has loaded. Every method raises only `StridescopeError`s, with one-line messages."""

    device: DeviceRecord
    reads_values_in_one_run: bool
    """Whether reading all tensors costs about as much as reading one."""

    def run(self, inputs: Arrays) -> dict[str, Array]:
        """Run inference once as a plain script would, and return the outputs under the importer's names."""

    def read_graph(self, inputs: Arrays, profile_seconds: float | None) -> EngineGraph:
        """Return the final graph at the shapes of `inputs`. Time its nodes for `profile_seconds`, unless it is None."""

    def iterate_passes(self, inputs: Arrays) -> Iterator[EnginePass]:
        """Yield, in order, each pass that changes the graph and each disabled pass."""

    def list_optional_passes(self) -> list[str]:
        """Return, in order, the enabled passes and rewrite rules that can be disabled and may change this model."""

    def read_values(self, inputs: Arrays, tensor_names: Collection[str]) -> dict[str, EngineValue]:
        """Return the values of tensors of the final graph, by `EngineTensor.name`, without changing the fusion."""

    def close(self) -> None:
        """Release the engine's memory and delete the temporary files. Garbage collection does so too."""


@runtime_checkable
class PassModelSaver(Protocol):
    """An `EngineModel` whose engine can save the model after a pass, so that a required pass can be blamed."""

    def save_model_after(self, pass_name: str, directory: Path) -> Path | None:
        """Return a model file in `directory` with the graph and weights after a pass that `iterate_passes` yielded."""


class Engine(Protocol):
    """An engine's `engine` module."""

    def get_version(self) -> str: ...

    def list_devices(self) -> list[DeviceRecord]:
        """Return the engine's devices, the default first."""

    def load_model(self, source: SourceModel, options: Options, expects_profile: bool) -> EngineModel:
        """Load the model. `options.overrides` has only "no-fusion" overrides, whose nodes are ids in `source`.

        With `expects_profile`, the caller is about to time the nodes, which an engine may prepare for.

        Raises:
            InputError: An option is invalid for this engine.
            DeviceError: No device matches `options.device`.
            ModelError: The engine rejects the model.
        """

    def format_disabled_passes(self, pass_names: Collection[str]) -> str:
        """Return the Python code with which a user's own script disables the passes."""

    def format_script_body(self, options: Options) -> str:
        """Return standalone Python code that defines `run_engine(model_path, inputs)` and `run_baseline(...)`.

        Both return arrays by output name: the first as `options` configure the engine, and the second from the
        engine's least optimized configuration, or from ONNX's reference implementation.
        """
