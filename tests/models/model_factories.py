"""Small ONNX models for tests, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
from onnx import helper

from stridescope.compiler import Compiler
from stridescope.importers.onnx.file import OnnxFile
from stridescope.importers.onnx.graph import import_graph
from stridescope.options import Options
from stridescope.runtime.executable import SanitizerOptions
from support import assert_outputs_equal, get_device, import_onnxruntime


def generate_floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def generate_integers(low, high, *shape, dtype=np.int64):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def parse_model(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>\n{text}')


def build_single_op_model(op, inputs, outputs=1, opset=21, dynamic=(), **attributes):
    """Return the model and its feed. The first input is fed, with symbolic `dynamic` axes; the rest are weights."""
    domain, _, name = op.rpartition(".")
    input_names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    output_names = [f"y{index}" for index in range(outputs)] if isinstance(outputs, int) else outputs
    shape = [f"n{axis}" if axis in dynamic else size for axis, size in enumerate(inputs[0].shape)]
    graph = helper.make_graph(
        [helper.make_node(name, input_names, output_names, domain=domain, **attributes)],
        name,
        [helper.make_tensor_value_info("x0", helper.np_dtype_to_tensor_dtype(inputs[0].dtype), shape)],
        [onnx.ValueInfoProto(name=output_name) for output_name in output_names if output_name],
        [
            onnx.numpy_helper.from_array(np.asarray(x), input_name)
            for input_name, x in zip(input_names[1:], inputs[1:], strict=True)
            if input_name
        ],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), {"x0": inputs[0]}


def run_onnxruntime(model, inputs):
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


class ModelRunner:
    """Unused memory is poisoned. `device_kind` is "reference", or an argument of `support.get_device`."""

    def __init__(self, model, device_kind=None, **options):
        self.model = model
        self.compiler = Compiler(
            import_graph(OnnxFile(model)),
            Options(device_kind if device_kind == "reference" else get_device(device_kind), **options),
            SanitizerOptions(poison_unused_memory=True),
        )

    def run(self, **inputs):
        inputs = {name: np.asarray(x) for name, x in inputs.items()}
        self.plan = self.compiler.get_plan({name: x.shape for name, x in inputs.items()}, inputs)
        return self.plan.run(inputs)

    def assert_matches_oracle(self, **inputs):
        outputs = self.run(**inputs)
        assert_outputs_equal(outputs, run_onnxruntime(self.model, {name: np.asarray(x) for name, x in inputs.items()}))
        return outputs
