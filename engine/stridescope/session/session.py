"""One model with one set of inputs."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Self

import numpy as np

from stridescope.compiler import Compiler
from stridescope.document import RunRecord
from stridescope.importers import ModelSource, iterate_model_files
from stridescope.ir.graph import Graph
from stridescope.ir.types import Array
from stridescope.options import InputSpec, Options
from stridescope.runtime.binding import Binding
from stridescope.runtime.reference import ReferenceCache
from stridescope.session.inputs import InputResolver, InputSource, PreparedRun, ProvidedInputs, ResolvedInputs
from stridescope.session.run_records import build_run_record


class Session:
    """Pairs a compiler with inputs, which it resolves once, on first use. Other inputs or options need a clone.

    Args:
        compiler: The imported model and its options.
        inputs: The inputs that the user provided. The others are generated.
        option_files: The files that the options were read from, which no output may overwrite.
        input_resolver: The resolver of another session of `compiler`, to share its cache.
    """

    def __init__(
        self,
        compiler: Compiler,
        inputs: InputSource,
        option_files: tuple[str, ...] = (),
        input_resolver: InputResolver | None = None,
    ) -> None:
        self.compiler, self.inputs, self._option_files = compiler, inputs, option_files
        self.input_resolver = input_resolver or InputResolver(compiler)
        self._provided_inputs: ProvidedInputs | None = None
        self._verified_run: tuple[Graph, Mapping[str, Array]] | None = None
        self._timed_run: tuple[RunRecord, Mapping[str, Array]] | None = None
        self._untimed_run: tuple[Binding, RunRecord] | None = None
        self._reference_cache: ReferenceCache | None = None
        self._resolved_inputs: ResolvedInputs | None = None

    @classmethod
    def from_source(cls, source: ModelSource, options: Options, inputs: InputSource) -> Self:
        """Import `source`. No pass runs until `prepare_run`."""
        return cls(Compiler(source, options), inputs)

    @property
    def source(self) -> ModelSource:
        return self.compiler.source

    @property
    def options(self) -> Options:
        return self.compiler.options

    @property
    def path(self) -> str | None:
        return None if isinstance(self.source, Graph) else str(Path(self.source))

    @property
    def has_random_inputs(self) -> bool:
        return self._resolve_inputs().has_random_inputs

    def clone_with_inputs(self, inputs: InputSource) -> "Session":
        """Return a session for `inputs` that shares this one's compiler, plans and device memory."""
        session = Session(self.compiler, inputs, self._option_files, self.input_resolver)
        session._verified_run, session._timed_run = self._verified_run, self._timed_run
        session._untimed_run, session._reference_cache = self._untimed_run, self._reference_cache
        return session

    def clone_with_options(self, options: Options) -> "Session":
        """Return a session that compiles the same model with `options`, for the same input values."""
        session = Session(self.compiler.clone_with_options(options), self.prepare_run().inputs, self._option_files)
        session._verified_run, session._reference_cache = self._verified_run, self._reference_cache
        return session

    def clone_without_plans(self) -> "Session":
        """Return a session with the same options and inputs that shares no plan or device memory with this one."""
        return Session(self.compiler.clone_with_options(self.options), self.inputs, self._option_files)

    def iterate_input_files(self) -> Iterator[str | None]:
        """Yield the files that no output may overwrite."""
        if isinstance(self.inputs, InputSpec):
            yield from self.inputs.list_files(self.path)
        yield from self._option_files
        yield from iterate_model_files(self.source)

    def read_provided_inputs(self) -> ProvidedInputs:
        """Return the validated inputs, without compiling the model."""
        if self._provided_inputs is None:
            self._provided_inputs = self.input_resolver.read_provided_inputs(self.inputs)
        return self._provided_inputs

    def prepare_run(self) -> PreparedRun:
        """Return the plan and the complete inputs. Kernels run only to find whether a failing branch is taken.

        Raises:
            InputError: The inputs or overrides are invalid.
            ModelError: The model does not compile.
            DeviceError: The requested device is unavailable.
        """
        return self._resolve_inputs().run

    def get_run_record(self) -> RunRecord:
        """Return the run's record without times, which the caller must not modify."""
        plan, inputs = self.prepare_run()
        # A graph with host nodes has a new merged binding each time, since each run may take other branches.
        binding = plan.bind_inputs(inputs).merge_segments()
        if not (self._untimed_run and self._untimed_run[0] is binding):
            self._untimed_run = binding, build_run_record(plan.bind_inputs(inputs), inputs, False)
        return self._untimed_run[1] | {"seeded": self.has_random_inputs}

    def get_reference_cache(self) -> ReferenceCache:
        """Return the reference values for these inputs. Clones share them while the lowered graph is the same."""
        plan, inputs = self.prepare_run()
        cache, lowered = self._reference_cache, plan.get_graph_after("lower")
        if not (cache and cache.graph is lowered and self._has_inputs(cache.inputs)):
            cache = self._reference_cache = ReferenceCache(lowered, inputs)
        return cache

    def mark_verified(self) -> None:
        """Record that the plan verifies on these inputs. Clones inherit that, to verify only what they change."""
        plan, inputs = self.prepare_run()
        self._verified_run = plan.graph, inputs

    def find_verified_graph(self) -> Graph | None:
        """Return the last plan's graph that verified on the same input values, in this session or an ancestor."""
        return self._verified_run[0] if self._verified_run and self._has_inputs(self._verified_run[1]) else None

    def store_timed_run(self, record: RunRecord) -> None:
        """Keep the times of a what-if, so that inspecting the changed model shows the same ones."""
        self._timed_run = record, self.prepare_run().inputs

    def pop_timed_run(self) -> RunRecord | None:
        """Return the stored record, once, if it was measured on the same input values."""
        timed_run, self._timed_run = self._timed_run, None
        if timed_run and self._has_inputs(timed_run[1]):
            return timed_run[0] | {"seeded": self.has_random_inputs}
        return None

    def _has_inputs(self, expected: Mapping[str, Array]) -> bool:
        inputs = self.prepare_run().inputs
        return inputs.keys() == expected.keys() and all(np.array_equal(inputs[name], expected[name]) for name in inputs)

    def get_kernel_source(self, node_id: str) -> str | None:
        """Return the node's edited or generated OpenCL source, or None if it has no kernel."""
        plan = self.prepare_run().plan
        node = plan.graph.nodes.get(node_id)
        return (node and node.custom_source) or plan.generate_kernel_source(node_id)

    def _resolve_inputs(self) -> ResolvedInputs:
        if self._resolved_inputs is None:
            self._resolved_inputs = self.input_resolver.complete_inputs(self.read_provided_inputs())
        return self._resolved_inputs
