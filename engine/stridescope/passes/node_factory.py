"""Creating the nodes that a rewrite introduces."""

from collections.abc import Mapping
from dataclasses import dataclass

from stridescope.ir.dims import Shape
from stridescope.ir.formula import Formula
from stridescope.ir.graph import Graph, GraphRewriter, Node
from stridescope.ir.op import Op
from stridescope.ir.types import Array
from stridescope.ir.weights import Weight
from stridescope.lowering.emit import fold_constant
from stridescope.ops.base import Constant
from stridescope.ops.elementwise import Elementwise
from stridescope.ops.movement import Broadcast, Reshape


def substitute_nodes(graph: Graph, nodes: Mapping[str, Node]) -> Graph:
    """Like `Graph.replace_nodes`, but `nodes` may read other inputs. Those left without consumers are removed."""
    if not nodes:
        return graph
    rewriter = GraphRewriter(graph)
    for node in rewriter:
        rewriter.add_nodes(nodes.get(node.id, node))
    return rewriter.build_graph()


@dataclass(frozen=True)
class NodeFactory:
    """Adds nodes with new ids, because the debugger expects an existing id to keep its value."""

    rewriter: GraphRewriter
    root: Node
    """The node that is rewritten. New nodes take its name, scope and origin."""

    def add_node(self, op: Op, *inputs: Node) -> Node:
        """Add `op` on `inputs`, or its value if they are all constant."""
        type = op.infer_type(*(source.type for source in inputs))
        weights = [source.op.weight if isinstance(source.op, Constant) else None for source in inputs]
        if inputs and not isinstance(op, Broadcast) and (weight := fold_constant(op, type, weights)):
            op, inputs = Constant(weight), ()
        node = Node(
            self.rewriter.generate_id(f"{self.root.id}.{op.title.lower()}"),
            op,
            tuple(source.id for source in inputs),
            (type,),
            name=self.root.name,
            origin=self.root.origin,
            scope=self.root.scope,
        )
        self.rewriter.add_nodes(node)
        return node

    def add_constant(self, array: Array) -> Node:
        return self.add_node(Constant(Weight.from_array(array)))

    def add_call(self, function: str, *inputs: Node) -> Node:
        return self.add_node(Elementwise(Formula.from_function(function, len(inputs), inputs[0].type.dtype)), *inputs)

    def add_cast(self, source: Node, dtype: str) -> Node:
        cast = Elementwise(Formula.from_function("cast", 1, dtype))
        return source if source.type.dtype == dtype else self.add_node(cast, source)

    def add_reshape(self, source: Node, shape: Shape) -> Node:
        return source if source.type.shape == shape else self.add_node(Reshape(shape), source)

    def replace_root(self, op: Op, *inputs: Node) -> None:
        """Compute the value of `root` as `op` on `inputs`."""
        input_ids = tuple(source.id for source in inputs)
        self.rewriter.add_nodes(self.root.copy_with(op=op, inputs=input_ids, epilogue=None))
