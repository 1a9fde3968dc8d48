"""The result of compilation: an executable graph, with the snapshot after each pass."""

from functools import cached_property

from stridescope.ir.graph import Graph
from stridescope.ir.host_values import MAP, STRING
from stridescope.ir.types import TensorType
from stridescope.ops.base import Output
from stridescope.passes.stage import Stage
from stridescope.runtime.device import Device
from stridescope.runtime.executable import Executable, SanitizerOptions


class Plan(Executable):
    def __init__(self, stages: list[Stage], device: Device, sanitizer: SanitizerOptions | None = None) -> None:
        super().__init__(stages[-1].graph, device, sanitizer)
        self.stages = stages

    def get_graph_after(self, stage_name: str) -> Graph:
        return next(stage.graph for stage in self.stages if stage.name == stage_name)

    @cached_property
    def host_output_types(self) -> dict[str, TensorType]:
        """The type of each output that is a string tensor, a sequence or a map, for which `run` returns a stand-in."""
        graph = self.get_graph_after("infer-shapes")
        outputs = (node for node in graph if isinstance(node.op, Output) and node.op.name not in graph.missing_outputs)
        types = {node.op.name: graph[source].types[port] for node in outputs for source, port in node.edges}  # type: ignore[attr-defined]
        return {
            name: type for name, type in types.items() if type.sequence_element or type.declared_dtype in (STRING, MAP)
        }
