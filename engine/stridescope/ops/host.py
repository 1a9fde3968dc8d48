"""Ops that run on the host between launches: ops without a kernel, size readback and control flow.

Each returns a tuple, which stays on the host. The first item is the node's output tensor, and `Take` uploads the rest.
An item may be a list of arrays, for a sequence; the node's output tensor is then its length.
An empty optional is None.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self, override

import numpy as np

from stridescope.document import Category
from stridescope.errors import ModelError
from stridescope.ir import dims
from stridescope.ir.dims import Dim
from stridescope.ir.graph import Node
from stridescope.ir.op import Op
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import DTYPES, Array, TensorType

COUNT = TensorType("i64", ())


@dataclass(frozen=True)
class HostOp(Op):
    type: TensorType
    defined_symbols: tuple[Dim, ...]
    """The symbols in its shape that get their values when it runs."""
    category: ClassVar[Category] = "host"
    is_foldable = False
    runs_on_host = True

    @property
    @override
    def defined_names(self) -> tuple[str, ...]:
        return tuple(map(str, self.defined_symbols))

    @property
    def reason(self) -> str:
        """Why it runs on the host."""
        raise NotImplementedError

    @override
    def infer_type(self, *inputs: TensorType) -> TensorType:
        return self.type

    def compute(self, *inputs: Any) -> Sequence[Any]:
        raise NotImplementedError

    @override
    def evaluate(self, inputs: Sequence[Array]) -> Array:
        return self.convert_item(self.compute(*inputs)[0])

    def convert_item(self, item: Any) -> Array:
        if self.type.optional_state:
            return np.asarray(item is not None, DTYPES[self.type.dtype])
        return np.asarray(len(item) if isinstance(item, list) else item, DTYPES[self.type.dtype])

    def read_symbol_values(self, tensor: Array) -> dict[str, int]:
        if tensor.ndim != self.type.rank:
            raise ModelError(f"{self.title} returned a tensor of rank {tensor.ndim}, but {self.type} was inferred")
        pairs = zip(self.type.shape, tensor.shape, strict=True)
        return {str(size): value for size, value in pairs if size in self.defined_symbols}

    @override
    def format_attributes(self) -> dict[str, str]:
        return {}


@dataclass(frozen=True)
class HostCall(HostOp):
    name: str
    function: Callable[..., Sequence[Any]]
    host_reason: str

    @property
    @override
    def title(self) -> str:
        return self.name

    @property
    @override
    def reason(self) -> str:
        return self.host_reason

    @override
    def compute(self, *inputs: Any) -> Sequence[Any]:
        return self.function(*inputs)


def create_empty_optional(element: TensorType) -> HostCall:
    type = replace(COUNT, sequence_element=element, optional_state="empty")
    return HostCall(type, (), "Optional", lambda: [None], "An empty optional is kept on the host.")


@dataclass(frozen=True)
class RandomCall(HostCall):
    """Returns different random numbers on each call, unless it is given a seed."""

    @override
    def compute(self, *inputs: Any, seed: int | None = None) -> Sequence[Any]:
        return self.function(*inputs, seed=seed)


@dataclass(frozen=True)
class DelegatedCall(HostCall):
    """Another engine runs the node."""


@dataclass(frozen=True)
class Placeholder(HostCall):
    """Returns arbitrary values for a node that cannot run, so that the nodes after it can be optimized and timed."""


@dataclass(frozen=True)
class MissingOutput(HostCall):
    """Replaces an output that depends on a node that cannot run. It keeps its inputs live, and discards them."""

    category = "control"


@dataclass(frozen=True)
class ReferenceCall(HostOp):
    """A node that has a kernel, but not for this device. Its numpy reference computes it."""

    node: Node
    host_reason: str

    @property
    @override
    def title(self) -> str:
        return self.node.op.title

    @property
    @override
    def reason(self) -> str:
        return self.host_reason

    @property
    @override
    def is_static(self) -> bool:
        return self.node.op.is_static

    @override
    def bind_symbols(self, sizes: SymbolBindings) -> Self:
        return replace(self, node=self.node.copy_with(op=self.node.op.bind_symbols(sizes)))

    @override
    def compute(self, *inputs: Array) -> Sequence[Any]:
        return (self.node.evaluate(list(map(np.asarray, inputs)), SymbolBindings({})),)

    @override
    def format_attributes(self) -> dict[str, str]:
        return self.node.op.format_attributes()


@dataclass(frozen=True)
class Take(HostOp):
    """Selects an item of its input's tuple. After two branches, the tuple is that of the branch that ran."""

    item: int
    is_per_iteration: bool = False
    """Whether it takes only the item's slice for the current loop iteration."""
    category = "control"

    @property
    @override
    def reason(self) -> str:
        return "It uploads a tensor from the host to the device."

    @override
    def compute(self, *tuples: Sequence[Any]) -> Sequence[Any]:
        items = next(items for items in tuples if len(items) > self.item)
        return (items[self.item][items[0]] if self.is_per_iteration else items[self.item],)

    @override
    def format_attributes(self) -> dict[str, str]:
        return {"item": str(self.item)}


@dataclass(frozen=True)
class ReadSizes(HostOp):
    """Binds the elements of a small tensor to the symbols that later shapes use."""

    category = "shape"

    @property
    @override
    def reason(self) -> str:
        return "Later shapes depend on these values, so the host waits for them."

    @override
    def compute(self, x: Array) -> Sequence[Any]:
        return (x,)

    @override
    def read_symbol_values(self, tensor: Array) -> dict[str, int]:
        return {str(symbol): int(value) for symbol, value in zip(self.defined_symbols, tensor.flat, strict=True)}

    @override
    def format_attributes(self) -> dict[str, str]:
        return {"symbols": dims.format_shape(self.defined_symbols)}


@dataclass(frozen=True)
class Begin(HostOp):
    """Opens a body, which extends to its End and reads only constants and this node's items.

    Its inputs are the maximum trip count, the condition, and the values that the body uses. Its items are the same,
    with the iteration number at index 0.
    """

    label: str
    kind: Literal["then", "else", "loop"]
    error: str | None = None
    """Why the body cannot run. It is raised only if a run enters the body."""
    category = "control"
    nesting_change = 1

    @property
    @override
    def defined_names(self) -> tuple[str, ...]:
        return (*super().defined_names, self.label)

    @property
    @override
    def title(self) -> str:
        return {"then": "If", "else": "Else", "loop": "Loop"}[self.kind]

    @property
    @override
    def reason(self) -> str:
        return "The host reads the condition, and launches the body's kernels if it holds."


@dataclass(frozen=True)
class End(HostOp):
    """Closes the body of its first input. The other inputs are the condition, the carried values and the scan outputs.

    Its items are the iteration count, the carried values and the stacked scan outputs. A branch that did not run has
    only the first.
    """

    carried_count: int
    empty_output_types: tuple[TensorType, ...] = ()
    """The types of the scan outputs of a loop with no iterations."""
    category = "control"
    nesting_change = -1

    @property
    @override
    def reason(self) -> str:
        return "The host reads the body's results, and decides whether it runs again."
