"""OpenVINO's ops that run on the host although their output shapes are known at compile time."""

import numpy as np

from stridescope.errors import InputError
from stridescope.importers.openvino.ops.arithmetic import require_float
from stridescope.importers.openvino.ops.registry import IrOp, register_converter
from stridescope.ir import dims
from stridescope.ir.types import Array, require
from stridescope.lowering.control import call_host
from stridescope.lowering.emit import Emitter, Value
from stridescope.lowering.tensor_ops import move_axis


def _invert_matrix(x: Array) -> list[Array]:
    try:
        return [np.linalg.inv(x)]
    except np.linalg.LinAlgError as error:
        raise InputError("a matrix is singular") from error


@register_converter("Inverse", category="host")
def _convert_inverse(emit: Emitter, op: IrOp, x: Value) -> Value:
    require_float(x)
    require(dims.equal(x.shape[-2], x.shape[-1]), "the matrices of {} are not square", x.shape)
    promoted = emit.promote_to_f32(move_axis(emit, x, -1, -2) if op.get_bool("adjoint") else x)
    [result] = call_host(
        emit, op.name, "numpy computes it, because it has no kernel.", _invert_matrix, [promoted], promoted.type
    )
    return emit.cast(result, x.dtype)
