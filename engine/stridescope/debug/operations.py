"""The debugger's operations, which `Debugger` and the worker call without knowing the engine."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol

from stridescope.debug.records import (
    BlameResult,
    ExecutionState,
    FailureCause,
    MemoryFault,
    OverrideOptions,
    ReductionResult,
    RunMetrics,
    ShapeRunResult,
    SliceSpec,
    TensorSlice,
    ValueView,
    Verification,
)
from stridescope.debug.stepping import Stepper
from stridescope.errors import InputError
from stridescope.ir.types import Array
from stridescope.messages import ProgressGenerator
from stridescope.options import Options, create_own_engine_error
from stridescope.session.inputs import InputSource

type ExpectedOutputs = str | Path | Mapping[str, Array] | None


class TensorReader(Protocol):
    def read_tensor(
        self, name: str, view: ValueView = "logical", state: ExecutionState | None = None, stage: str | None = None
    ) -> ProgressGenerator[Array]: ...

    def read_slice(
        self, name: str, spec: SliceSpec, state: ExecutionState | None = None, stage: str | None = None
    ) -> ProgressGenerator[TensorSlice]: ...


class DebugOperations(ABC):
    """`Debugger` documents the operations. Those that are not abstract need Stridescope's own engine."""

    @property
    @abstractmethod
    def options(self) -> Options: ...

    @abstractmethod
    def clone_with_options(self, options: Options) -> "DebugOperations":
        """Return the operations on the same model and input values, compiled with `options`."""

    @property
    @abstractmethod
    def value_reader(self) -> TensorReader: ...

    @abstractmethod
    def verify_run(
        self, expected: ExpectedOutputs = None, use_oracle: bool = True
    ) -> ProgressGenerator[Verification]: ...

    @abstractmethod
    def measure_metrics(self, name: str | None) -> ProgressGenerator[RunMetrics]: ...

    @abstractmethod
    def find_plan_node_id(self, name: str) -> str:
        """Return the id of the final plan's node that `name` refers to, or raise InputError."""

    @abstractmethod
    def resolve_node_id(self, name: str) -> str:
        """Return the id by which a fusion override refers to `name`, which the final plan may lack."""

    @abstractmethod
    def list_override_options(self, name: str) -> OverrideOptions: ...

    def find_fault(self) -> ProgressGenerator[BlameResult]:
        raise create_own_engine_error("blame", self.options)

    def reduce_model(
        self, output_path: Path, protected_files: Iterable[str | None] = ()
    ) -> ProgressGenerator[ReductionResult | None]:
        raise create_own_engine_error("reduce", self.options)

    def extract_node(
        self, node_id: str, cause: FailureCause, output_path: Path, protected_files: Iterable[str | None]
    ) -> ReductionResult:
        raise create_own_engine_error("extracting a kernel that crashes", self.options)

    @property
    def stepper(self) -> Stepper:
        raise create_own_engine_error("stepping through kernels", self.options)

    def check_memory(self) -> ProgressGenerator[list[MemoryFault]]:
        raise create_own_engine_error("checking memory", self.options)

    def get_kernel_source(self, name: str) -> str:
        raise create_own_engine_error("a kernel's source", self.options)

    def run_shape_sequence(self, sequence: Iterable[InputSource]) -> ProgressGenerator[list[ShapeRunResult]]:
        raise create_own_engine_error("a sequence of shapes", self.options)

    def _find_optional_node_id(self, name: str) -> str | None:
        """Return None if the plan has no such node, since an override can remove the node that it refers to."""
        try:
            return self.find_plan_node_id(name)
        except InputError:
            return None
