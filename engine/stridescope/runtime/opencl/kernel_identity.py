"""The name under which a kernel's source is shown, saved, and matched to a launch by `--kernel`.

Inside a generated program a kernel is named after a digest of its text, so that equal texts share one kernel. A saved
source must survive changes to that text, so its name has a digest of what the source depends on instead: the op, the
layouts, the parameter list and the launch grid.
"""

import hashlib
import re
from dataclasses import fields, is_dataclass, replace

from stridescope.codegen.kernel_spec import KernelSpec, TensorSpec
from stridescope.ir import dims
from stridescope.ops.windows import SlidingWindowOp
from stridescope.runtime.opencl.arguments import KernelStep

_DIGEST_LENGTH = 10
STABLE_NAME_PATTERN = re.compile(rf"\w+_[0-9a-f]{{{_DIGEST_LENGTH}}}")


def compute_stable_name(step: KernelStep) -> str:
    spec, code = step.invocation.spec, step.code
    parameter_types = [type for type, _ in code.parameters]
    arguments = code.sizes, code.zero_padding_size
    operation = type(spec.op).__name__, spec.op, spec.epilogue, spec.variant_row_counts
    layouts = [_remove_halo(tensor) for tensor in spec.tensors], _find_used_halo(spec)
    identity = (operation, layouts, parameter_types, arguments, code.group_counts, code.group_size)
    digest = hashlib.sha256(_serialize_value(identity).encode()).hexdigest()
    return f"{step.node.kernel}_{digest[:_DIGEST_LENGTH]}"


def _remove_halo(tensor: TensorSpec) -> TensorSpec:
    """To a kernel that never reads the padding, a halo equals a window. `reduce` turns windows into halos."""
    zeros = (0,) * tensor.layout.rank
    return replace(tensor, layout=replace(tensor.layout, halo_lower=zeros, halo_upper=zeros))


def _find_used_halo(spec: KernelSpec) -> list[dims.Dim]:
    """Return the part of the input's halo that a convolution or a pool reads in place of its own padding."""
    if not isinstance(spec.op, SlidingWindowOp):
        return []
    layout = spec.inputs[0].layout
    halo = (*layout.halo_lower[2:], *layout.halo_upper[2:])
    pads = (*spec.op.lower, *spec.op.compute_overhang(layout.shape))
    return [dims.minimum(halo_size, pad) for halo_size, pad in zip(halo, pads, strict=True)]


def _serialize_value(value: object) -> str:
    """Omit the names of classes and fields, so that renaming one keeps the digest."""
    if is_dataclass(value):
        return _serialize_value([getattr(value, field.name) for field in fields(value) if field.compare])
    if isinstance(value, frozenset):
        return _serialize_value(sorted(value))
    if isinstance(value, tuple | list):
        return f"({','.join(map(_serialize_value, value))})"
    return str(value)
