"""TFLite's branches, loops and composites, whose bodies are other subgraphs of the file."""

from collections.abc import Sequence

from stridescope.importers.tflite.ops.registry import COPY, TfliteOp, register_converter
from stridescope.lowering.control import MAX_TRIP_COUNT, emit_branch, emit_loop, inline_graph
from stridescope.lowering.emit import Emitter, Value


@register_converter("IF", category="control", traits=COPY)
def _convert_if(emit: Emitter, op: TfliteOp, condition: Value, *arguments: Value) -> Sequence[Value]:
    op.ignore_inputs(*arguments, reason="a body need not read its arguments")
    then_graph, else_graph = op.get_body("then"), op.get_body("else")
    return emit_branch(
        emit,
        condition,
        arguments,
        lambda *values: inline_graph(emit, then_graph, values),
        lambda *values: inline_graph(emit, else_graph, values),
    )


@register_converter("STABLEHLO_COMPOSITE", category="control", traits=COPY, note="by its decomposition")
def _convert_composite(emit: Emitter, op: TfliteOp, *arguments: Value) -> Sequence[Value]:
    op.ignore_attributes(*op.options, reason="the decomposition defines the op")
    op.ignore_inputs(*arguments, reason="a body need not read its arguments")
    return inline_graph(emit, op.get_body("decomposition"), arguments)


@register_converter("WHILE", category="control", traits=COPY)
def _convert_while(emit: Emitter, op: TfliteOp, *arguments: Value) -> Sequence[Value]:
    condition_graph, body_graph = op.get_body("cond"), op.get_body("body")

    def emit_body(iteration: Value, condition: Value, *carried: Value) -> Sequence[Value]:
        results = inline_graph(emit, body_graph, carried)
        return [*inline_graph(emit, condition_graph, results), *results]

    [condition] = inline_graph(emit, condition_graph, arguments)
    return emit_loop(emit, emit.constant(MAX_TRIP_COUNT, "i64"), condition, arguments, (), (), emit_body)
