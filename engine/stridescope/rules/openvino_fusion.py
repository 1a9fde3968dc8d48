"""The ops that OpenVINO's GPU plugin fuses into a data movement, which then needs a kernel.

Stridescope's passes never fuse into a data movement, so the rules predict the plugin's fusion from the graph.
"""

from stridescope.ir.formula import FUNCTIONS, FormulaStep
from stridescope.ir.graph import Graph, Node
from stridescope.ops.base import Constant, Input
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.movement import Concat, Crop, Permute, Reorder, Reshape
from stridescope.ops.rows import Reduce
from stridescope.ops.windows import Conv
from stridescope.rules.evaluation import RuleMatch
from stridescope.rules.openvino_primitives import is_in_shape_subgraph
from stridescope.rules.registry import ONEDNN
from stridescope.rules.sites import RuleContext, RuleSite, is_onednn

_UNARY_NON_ACTIVATIONS = ("cast", "nonzero", "reciprocal", "bit_not", "to_bits", "from_bits")
_PARAMETRIC_ACTIVATIONS = ("clip", "prelu", "pow")
_FUSABLE_BINARY_FUNCTIONS = ("add", "sub", "mul", "div")
TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def check_fused_ops(site: RuleSite) -> RuleMatch | None:
    """Return a match if the node has fused ops, or would have them in the plugin."""
    if site.node.epilogue:
        return RuleMatch("It has fused ops.")
    consumer = find_fused_consumer(site.context, site.node)
    return consumer and RuleMatch(f"The plugin fuses {consumer.id} into it.", (consumer.id,))


def find_fused_consumer(context: RuleContext, node: Node) -> Node | None:
    """Return the element-wise node whose first op the plugin fuses into `node`."""
    graph = context.graph
    if not _can_fuse_activation(context, node) or (consumer := _get_sole_consumer(graph, node)) is None:
        return None
    step = _find_fusable_step(graph, node, consumer)
    if isinstance(node.op, Permute) and step and step.function in _FUSABLE_BINARY_FUNCTIONS:
        return consumer if consumer.type.shape == node.type.shape else None
    # The plugin first moves an activation above a chain of transparent nodes, if the chain's producer allows it.
    last = node
    if not _is_transparent(graph, node):
        while _is_transparent(graph, consumer):
            last, consumer = consumer, graph[graph.consumers[consumer.id][0]]
        step = _find_fusable_step(graph, last, consumer)
    if step is None or not is_activation(graph, consumer, step):
        return None
    if step.function == "tanh" and context.config.policy in ONEDNN:
        return None
    producer = node
    while _is_transparent(graph, producer):
        producer = graph[producer.inputs[0]]
    moves_above = producer is not node and not isinstance(producer.op, Input) and _get_sole_consumer(graph, producer)
    return None if moves_above else consumer


def is_activation(graph: Graph, node: Node, step: FormulaStep) -> bool:
    """Return whether `step` of the element-wise `node` is an activation primitive in the plugin."""
    if FUNCTIONS[step.function].arity == 1:
        return step.function not in _UNARY_NON_ACTIVATIONS
    parameters = [graph[node.inputs[~arg]] if arg < 0 else None for arg in step.args[1:]]
    is_scalar = (
        parameter and isinstance(parameter.op, Constant) and parameter.type.element_count == 1
        for parameter in parameters
    )
    return step.function in _PARAMETRIC_ACTIVATIONS and all(is_scalar)


def find_absorbing_convolution(context: RuleContext, permute: Node) -> Node | None:
    """Return the adjacent oneDNN convolution that performs `permute` by writing or reading `byxf`."""
    graph = context.graph
    if not isinstance(permute.op, Permute) or context.is_dynamic(permute) or graph.is_result(permute.id):
        return None
    producer, consumers = graph[permute.inputs[0]], [graph[consumer] for consumer in graph.consumers[permute.id]]
    candidates = []
    if permute.op.axes == TO_CHANNELS_LAST and _get_sole_consumer(graph, producer):
        candidates = [producer]
    elif permute.op.axes == TO_CHANNELS_FIRST:
        candidates = [consumer for consumer in consumers if consumer.inputs[0] == permute.id]
    convolutions = [node for node in candidates if isinstance(node.op, Conv) and is_onednn(node, context.config)]
    return convolutions[0] if convolutions and not (permute.epilogue or find_fused_consumer(context, permute)) else None


def has_in_place_sum(graph: Graph, node: Node) -> bool:
    """Return whether oneDNN would accumulate the static `node` into the buffer of a fused addition's other operand."""
    if node.epilogue is None or not node.type.is_static:
        return False
    operands = [node.id, *node.inputs[len(node.operands) :]]
    addends = [
        graph[operands[~arg]] for step in node.epilogue.steps if step.function == "add" for arg in step.args if arg < -1
    ]
    # A residual block's input qualifies too, if it is at most four first inputs above `node`.
    ancestors = [node]
    while len(ancestors) < 5 and ancestors[-1].inputs:
        ancestors.append(graph[ancestors[-1].inputs[0]])
    return any(
        addend.layout == node.layout
        and not isinstance(addend.op, Constant)
        and len(graph.consumers[addend.id]) <= 1 + (addend in ancestors and not isinstance(addend.op, Input))
        for addend in addends
    )


def _get_sole_consumer(graph: Graph, node: Node) -> Node | None:
    consumers = graph.consumers[node.id]
    return graph[consumers[0]] if len(consumers) == 1 else None


def _can_fuse_activation(context: RuleContext, node: Node) -> bool:
    if is_in_shape_subgraph(node):
        return False
    if isinstance(node.op, Crop | Permute):
        return True
    if context.config.policy in ONEDNN:
        return False
    if isinstance(node.op, Reorder):
        # Fusion precedes the insertion of reorders.
        return node.op.cause is None
    return isinstance(node.op, Concat) or (isinstance(node.op, Reshape) and not context.is_dynamic(node))


def _is_transparent(graph: Graph, node: Node) -> bool:
    """Return whether the plugin can move an activation above `node`."""
    if not isinstance(node.op, Reshape | Reorder) or node.epilogue or _get_sole_consumer(graph, node) is None:
        return False
    source = graph[node.inputs[0]]
    follows_reduce = isinstance(node.op, Reshape) and isinstance(source.op, Reduce)
    return (source.type.rank, source.type.dtype) == (node.type.rank, node.type.dtype) and not follows_reduce


def _find_fusable_step(graph: Graph, source: Node, consumer: Node) -> FormulaStep | None:
    """Return the only step of `consumer` that reads `source`, unless that step produces a graph output."""
    if not isinstance(consumer.op, Elementwise):
        return None
    steps = consumer.op.formula.steps
    consuming_steps = [step for step in steps for arg in step.args if arg < 0 and consumer.inputs[~arg] == source.id]
    if len(consuming_steps) != 1 or (
        consuming_steps[0] is steps[-1] and not consumer.epilogue and graph.is_result(consumer.id)
    ):
        return None
    return consuming_steps[0]
