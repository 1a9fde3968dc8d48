"""Writes small TFLite files for tests."""

from importlib import import_module

import flatbuffers
import numpy as np
import tflite


class Table(dict):
    """The fields of a schema table, by their names in the schema."""

    def __init__(self, table_name, /, **fields):
        super().__init__(fields)
        self.table_name = table_name

    def serialize(self, builder):
        values = {name: _serialize_value(builder, value) for name, value in self.items() if value is not None}
        module = import_module(f"tflite.{self.table_name}")
        module.Start(builder)
        for name, value in values.items():
            getattr(module, f"Add{name.title().replace('_', '')}")(builder, value)
        return module.End(builder)


def _serialize_value(builder, value):
    if isinstance(value, Table):
        return value.serialize(builder)
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if not isinstance(value, list):
        return value
    offsets = [item.serialize(builder) for item in value]
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()


def make_ints(*values):
    return np.array(values, np.int32)


class TfliteBuilder:
    """One subgraph. Its methods return tensor indices."""

    def __init__(self, parent=None):
        self.tensors, self.operators, self.inputs, self.outputs = [], [], [], []
        self.buffers = parent.buffers if parent else [Table("Buffer")]
        self.op_codes = parent.op_codes if parent else []
        self.subgraphs = parent.subgraphs if parent else []
        self.index = len(self.subgraphs)
        self.subgraphs.append(self)

    def add_tensor(self, shape, dtype="float32", scale=None, zero_point=0, axis=0, **fields):
        if scale is not None:
            scales = np.array(scale, np.float32, ndmin=1)
            zero_points = np.full(scales.shape, zero_point, np.int64)
            fields["quantization"] = Table(
                "QuantizationParameters", scale=scales, zero_point=zero_points, quantized_dimension=axis
            )
        defaults = {
            "name": f"t{len(self.tensors)}",
            "shape": np.abs(make_ints(*shape)),
            "shape_signature": make_ints(*shape) if -1 in shape else None,
            "type": getattr(tflite.TensorType, dtype.upper()),
        }
        self.tensors.append(Table("Tensor", **defaults | fields))
        return len(self.tensors) - 1

    def add_input(self, shape, dtype="float32", **fields):
        self.inputs.append(self.add_tensor(shape, dtype, **fields))
        return self.inputs[-1]

    def add_constant(self, array, **fields):
        self.buffers.append(Table("Buffer", data=np.frombuffer(array.tobytes(), np.uint8)))
        fields = {"shape": array.shape, "dtype": array.dtype.name, "buffer": len(self.buffers) - 1} | fields
        return self.add_tensor(**fields)

    def add_op(self, name, /, inputs, options=None, outputs=None, custom_options=None, **tensor_fields):
        """An input is a tensor index or an array. Without `outputs`, `tensor_fields` describe the only result."""
        code = getattr(tflite.BuiltinOperator, name if custom_options is None else "CUSTOM")
        custom_code = None if custom_options is None else name
        version = 2 if name == "BROADCAST_TO" else 1  # LiteRT has no version 1 of this op.
        self.op_codes.append(
            Table(
                "OperatorCode",
                version=version,
                builtin_code=code,
                deprecated_builtin_code=min(code, 127),
                custom_code=custom_code,
            )
        )
        inputs = [x if isinstance(x, int) else self.add_constant(np.asarray(x)) for x in inputs]
        outputs = outputs or [self.add_tensor(**{"shape": ()} | tensor_fields)]
        operator = Table(
            "Operator", opcode_index=len(self.op_codes) - 1, inputs=make_ints(*inputs), outputs=make_ints(*outputs)
        )
        if options is not None:
            operator["builtin_options_type"] = getattr(tflite.BuiltinOptions, options.table_name)
            operator["builtin_options"] = options
        if custom_options:
            operator["custom_options"] = np.frombuffer(custom_options, np.uint8)
        self.operators.append(operator)
        self.outputs = outputs
        return outputs[0]

    def save(self, path):
        """The outputs are `outputs`, by default those of the last op."""
        subgraphs = [
            Table(
                "SubGraph",
                tensors=graph.tensors,
                operators=graph.operators,
                inputs=make_ints(*graph.inputs),
                outputs=make_ints(*graph.outputs),
            )
            for graph in self.subgraphs
        ]
        builder = flatbuffers.Builder()
        fields = {"buffers": self.buffers, "operator_codes": self.op_codes, "subgraphs": subgraphs}
        builder.Finish(Table("Model", version=3, description="test", **fields).serialize(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path
