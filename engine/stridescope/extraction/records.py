"""The plain data of an extraction. This module imports only the standard library."""

from typing import NamedTuple, TypedDict

from stridescope.document import DeclaredTensor

INPUTS_SUFFIX = ".inputs.npz"


class SubgraphSpec(NamedTuple):
    """The part of a model to extract: either between tensors, or around `nodes`."""

    from_tensors: tuple[str, ...] = ()
    to_tensors: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    saves_inputs: bool = True
    """Whether to compute and save the values of its inputs, which runs the part of the model before it."""


class ExtractionResult(TypedDict):
    model: str
    inputs_file: str | None
    """The values that the subgraph's inputs have in the whole model. None if they were not computed."""
    seeded: bool
    """Whether those values derive from random inputs."""
    node_count: int
    """Excludes constants."""
    inputs: list[DeclaredTensor]
    outputs: list[DeclaredTensor]
    notices: list[str]
