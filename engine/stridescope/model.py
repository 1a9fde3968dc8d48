"""The Python API: compile a model in this process, run it, and get its report."""

import operator
import os
import threading
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stridescope.document import Document, create_document
from stridescope.engines import dispatch
from stridescope.engines.dispatch import AnySession
from stridescope.engines.session import EngineSession
from stridescope.errors import InputError, ModelError
from stridescope.files import check_output_path
from stridescope.importers import ModelSource
from stridescope.ir.types import Array
from stridescope.messages import StageMessage, apply_message, run_to_completion
from stridescope.options import OWN_ENGINE, Options
from stridescope.overrides import Override, merge_overrides, read_overrides
from stridescope.reports import to_networkx
from stridescope.reports.formatting import format_missing_outputs
from stridescope.reports.recording import CAPTURE_SUFFIX, CaptureOptions, Recording, pause_gc
from stridescope.runtime.device import Device
from stridescope.runtime.inputs import require_inputs
from stridescope.session.outputs import run_plan
from stridescope.session.session import Session

if TYPE_CHECKING:
    import networkx as nx

    from stridescope.debug.debugger import Debugger
    from stridescope.decoder import Decoder
    from stridescope.reports.summary.builder import ModelSummary
    from stridescope.reports.sweep_records import SweepResult


class Model:
    """A compiled model. `compile` creates it.

    Methods are thread-safe: concurrent calls are serialized. A method that takes no inputs, or gets `inputs=None`,
    uses the inputs of the last call to `run`, `report` or `record`. Every method except `run` generates random values
    for omitted inputs.
    """

    def __init__(self, source: ModelSource, options: Options, option_files: tuple[str, ...] = ()) -> None:
        self._session = dispatch.create_session(source, options, {}, option_files)
        self._last_inputs: Mapping[str, Array] = {}
        self._locks_by_pid: dict[int, threading.Lock] = {}
        own_session = self._session if isinstance(self._session, Session) else self._session.reference
        self.compiler, self._state_initializer = own_session.compiler, own_session.input_resolver.state_initializer
        if isinstance(self._session, EngineSession):
            self._session.load_model()
            return
        _, notices = self.compiler.device_selection
        for notice in notices:
            warnings.warn(notice, stacklevel=3)
        self.compiler.compile_eagerly()

    @property
    def _lock(self) -> threading.Lock:
        # A forked child inherits held locks, but not the threads that would release them.
        return self._locks_by_pid.setdefault(os.getpid(), threading.Lock())

    @property
    def device(self) -> str:
        """The name of the device that runs the model."""
        if isinstance(self._session, EngineSession):
            return self._session.load_model().device["name"]
        return self.compiler.device.name

    @property
    def missing_outputs(self) -> dict[str, str]:
        """The reason for each output that `run` omits. Raises as `report` does."""
        with self._lock:
            session = self._create_session()
            return dict(session.prepare_run().plan.graph.missing_outputs) if isinstance(session, Session) else {}

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run inference once.

        Args:
            inputs: Arrays by input name, in any shapes that the model allows. Values are cast to the declared dtype if
                they fit its range. An omitted input that has a default or initial value takes that. An input of an
                optional type is empty if it is None or omitted.

        Returns:
            Newly allocated arrays by output name. A sequence is a list of arrays, the result of ZipMap a list of
            dicts, and an empty optional None. An output that depends on a node that cannot run is omitted, with a
            warning.

        Raises:
            InputError: An input is missing or unknown, has an invalid shape or dtype, or gives an index out of range.
            ModelError: The model does not compile for these inputs, its weights cannot be read, or every output is
                missing.
            DeviceError: A kernel fails to build or launch, or the device is out of memory.
        """
        arrays = self.compiler.convert_inputs(inputs)
        with self._lock:
            arrays = self._state_initializer.add_initial_values(arrays)
            empty_inputs = tuple(name for name in self.compiler.optional_type_names if name not in arrays)
            require_inputs(self.compiler.input_types, (*arrays, *empty_inputs) if empty_inputs else arrays)
            if isinstance(self._session, EngineSession):
                outputs = self._session.load_model().run(arrays)
            else:
                shapes = {name: array.shape for name, array in arrays.items()}
                variant = self.compiler.select_variant(shapes, arrays, empty_inputs=empty_inputs)
                plan, outputs = self.compiler.run_variant(variant, lambda plan: run_plan(plan, arrays))
                for line in format_missing_outputs(plan.graph.missing_outputs):
                    warnings.warn(line, stacklevel=2)
                for notice in plan.executor.build_notices:
                    warnings.warn(notice, stacklevel=2)
            self._last_inputs = arrays
        return outputs

    def create_decoder(self) -> "Decoder":
        """Create a decoder, which keeps the model's key-value cache on the device between runs.

        It has its own plan and device memory, so this model remains usable.

        Raises:
            ModelError: The model has no cache that it extends with a concat, or has a node that runs on the host.
            InputError: The model runs on another engine, or on numpy.
        """
        from stridescope.decoder import Decoder  # Running a model does not need its imports.

        if isinstance(self._session, EngineSession):
            raise InputError(f"a decoder requires engine={OWN_ENGINE!r}")
        with self._lock:
            return Decoder(self.compiler)

    def report(
        self, inputs: Mapping[str, Any] | None = None, run: bool = True, load_passes: bool = True
    ) -> dict[str, Any]:
        """Build the layout report of the final plan.

        Args:
            inputs: Arrays by input name, which determine the shapes in the report.
            run: Whether to run the model and include measured times.
            load_passes: As for `record`.

        Returns:
            The report as JSON-compatible data, in the format of `report.schema.json`.

        Raises:
            StridescopeError: As for `run`, except that inputs may be omitted.
        """
        return self.record(inputs, run, load_passes).report()

    def summarize(self, inputs: Mapping[str, Any] | None = None, run: bool = True) -> "ModelSummary":
        """Total the model's costs by op, block and dtype, its memory by use, and its findings by cause.

        Args:
            inputs: Arrays by input name, which determine the shapes.
            run: Whether to run the model and include measured times.

        Returns:
            The object that `stridescope summary --json` prints.

        Raises:
            StridescopeError: As for `run`, except that inputs may be omitted.
        """
        return self.record(inputs, run, load_passes=False).summarize()

    def sweep(self, dims: str | Iterable[str] = (), sizes: Iterable[int] = (), run: bool = True) -> "SweepResult":
        """Measure latency and memory at several sizes, on random inputs.

        Args:
            dims: The dynamic dim to sweep, or several that all get each size. If there are none, a decoder's prefill
                and decode are measured at each context length.
            sizes: The sizes. By default they surround the size in the last inputs.
            run: Whether to run the model and include measured times.

        Returns:
            The object that `stridescope sweep --json` prints. A size that the model rejects has an `error`.

        Raises:
            InputError: A dim is unknown or a size is invalid, or `dims` is empty and the model is not a decoder.
            StridescopeError: The model fails at every size.
        """
        from stridescope.engines.sweep import SweepSpec, run_sweep  # Running a model does not need its imports.

        spec = SweepSpec((dims,) if isinstance(dims, str) else tuple(dims), tuple(map(operator.index, sizes)))
        with self._lock:
            return run_to_completion(run_sweep(self._create_session(), spec, run))

    def to_networkx(self, after: str | None = None) -> "nx.MultiDiGraph[str]":
        """Convert the model to a networkx graph, without running it.

        Args:
            after: The name of the pass after which to take the graph. None selects the final plan.

        Returns:
            A graph whose nodes are node ids, with the report's fields as attributes.

        Raises:
            InputError: `after` is not the name of a pass.
            ModelError: The model does not compile for the last inputs.
        """
        return to_networkx(self.record(run=False, load_passes=after is not None).report(after))

    def capture(self, path: str | Path, tensors: bool = False, weights: bool = False) -> None:
        """Run and time the model, and save a capture.

        Args:
            path: The .stridescope file to write.
            tensors: Whether to include the values of inputs and computed tensors.
            weights: Whether to include the values of weights.

        Raises:
            InputError: `path` has another suffix, cannot be written, or is one of the model's files.
            StridescopeError: The model fails to run, as for `run`.
        """
        from stridescope.capture_builder import save_capture  # Running a model does not need its imports.

        with self._lock:
            session = self._create_session()
            check_output_path(Path(path), [CAPTURE_SUFFIX], session.iterate_input_files())
            save_capture(session, _record_document(session, run=True), Path(path), CaptureOptions(tensors, weights))

    def record(self, inputs: Mapping[str, Any] | None = None, run: bool = True, load_passes: bool = True) -> Recording:
        """Record the graph after every pass, for `Recording.report` or `reports.diff`.

        Args:
            inputs: Arrays by input name, which determine the shapes in the recording.
            run: Whether to run the model and include measured times.
            load_passes: Whether to record another engine's passes, for which it loads the model once per pass.

        Returns:
            The recording, which refers to no device memory.

        Raises:
            StridescopeError: As for `run`, except that inputs may be omitted.
        """
        with self._lock:
            if inputs is not None:
                self._last_inputs = self.compiler.convert_inputs(inputs)
            return Recording(_record_document(self._create_session(), run, load_passes))

    def debug(self, inputs: Mapping[str, Any] | None = None) -> "Debugger":
        """Create a debugger. It has its own plan and device memory, so this model remains usable.

        Args:
            inputs: Arrays by input name, on which the debugger runs the model.

        Returns:
            A debugger that is halted before the first node.

        Raises:
            InputError: An input is unknown, or has an invalid shape or dtype.
            ModelError: The model does not compile for these inputs.
        """
        from stridescope.debug.debugger import Debugger  # Running a model does not need its imports.

        arrays = self._last_inputs if inputs is None else self.compiler.convert_inputs(inputs)
        session = self._session.clone_with_inputs(arrays).clone_without_plans()
        return Debugger(dispatch.create_debug_session(session), self.compiler.input_types.keys())

    def _create_session(self) -> AnySession:
        return self._session.clone_with_inputs(self._last_inputs)


def _record_document(session: AnySession, run: bool, load_passes: bool = True) -> Document:
    document = create_document()
    with pause_gc():
        for message in dispatch.stream_inspection(session, run, load_passes):
            apply_message(document, message)
    return document


def compile(
    source: ModelSource,
    device: str | Device | None = None,
    precision: str = "f32",
    policy: str = "best",
    disable_passes: Iterable[str] = (),
    overrides: Iterable[Override] | str | Path = (),
    kernels: Mapping[str, str] | None = None,
    engine: str = OWN_ENGINE,
    optimization_level: str = "all",
    thread_count: int | None = None,
) -> Model:
    """Import a model and run the optimization passes. Weights are read and kernels are built at the first run.

    Args:
        source: The path of a model file, or a graph from `Builder`.
        device: An id from `stridescope devices`, "cpu", "gpu", "reference" for numpy, or part of a device's name. None
            selects the best working device, and warns about each one that is skipped.
        precision: "f32", or "f16" to store tensors and weights in half precision.
        policy: The set of in-place rules: "best", "openvino", "openvino-onednn" or "copy".
        disable_passes: The names of optional passes to skip.
        overrides: Forced decisions, or the path of an overrides file.
        kernels: OpenCL C source by node, to replace those nodes' generated kernels.
        engine: "opencl" for Stridescope's own, "onnxruntime" or "openvino". Another engine loads the model now, and
            `device`, `precision` and `disable_passes` then refer to its devices, precisions and passes.
        optimization_level: For ONNX Runtime: "disabled", "basic", "extended" or "all".
        thread_count: For another engine, its number of CPU threads. None leaves that to the engine.

    Returns:
        The compiled model. If its structure depends on the inputs, the passes run at the first use instead.

    Raises:
        ModelError: The model cannot be read, is invalid, or has no node that can run.
        InputError: An option or override is invalid.
        DeviceError: No device matches `device`, or that device does not work, or `engine` is not installed.
    """
    disabled_passes = (disable_passes,) if isinstance(disable_passes, str) else tuple(disable_passes)
    option_files: tuple[str, ...] = ()
    if isinstance(overrides, str | Path):
        option_files, overrides = (str(overrides),), read_overrides(overrides)
    else:
        overrides = merge_overrides((), *overrides)
    kernel_pairs = tuple((kernels or {}).items())
    options = Options(
        device, precision, policy, disabled_passes, overrides, kernel_pairs, engine, optimization_level, thread_count
    )
    return Model(source, options, option_files)


def summarize(
    source: ModelSource, inputs: Mapping[str, Any] | None = None, run: bool = True, **options: Any
) -> "ModelSummary":
    """Compile a model and return `Model.summarize`. If no node can run, warn and summarize the file's own ops.

    Args:
        source: The path of a model file, or a graph from `Builder`.
        inputs: Arrays by input name, which determine the shapes.
        run: Whether to run the model and include measured times.
        **options: The other arguments of `compile`.

    Raises:
        ModelError: The model cannot be read.
        StridescopeError: As for `compile` and `Model.run`.
    """
    try:
        return compile(source, **options).summarize(inputs, run)
    except ModelError as error:
        document = create_document()
        for message in dispatch.stream_inspection(dispatch.create_session(source, Options("reference"), {}), False):
            apply_message(document, message)
            if isinstance(message, StageMessage) and message.stage["name"] == "infer-shapes":
                break
        warnings.warn(f"nothing was measured: {error}", stacklevel=2)
        return Recording(document | {"engine": None, "device": None, "options": None}).summarize()
