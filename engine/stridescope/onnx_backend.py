"""The ONNX Backend interface, for `onnx.backend.test` and other tools that use it."""

from collections.abc import Mapping, Sequence
from typing import Any, override

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from stridescope.errors import InputError, ModelError
from stridescope.importers.onnx.dtypes import NARROW_TYPES
from stridescope.importers.onnx.file import OnnxFile
from stridescope.importers.onnx.graph import import_graph
from stridescope.model import Model, compile
from stridescope.runtime.device_selection import list_devices


class StridescopeBackendRep(BackendRep):
    """A compiled model, as returned by `prepare`."""

    def __init__(self, model: Model, outputs: Sequence[onnx.ValueInfoProto]) -> None:
        self.model, self._outputs = model, outputs

    @override
    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run inference once.

        Args:
            inputs: A mapping by input name, a list or tuple in the graph's input order, or the only input. Each value
                is an array or an `onnx.TensorProto`.
            **kwargs: Ignored.

        Returns:
            The outputs with their declared element types, in a tuple that can also be indexed by output name.

        Raises:
            InputError: The number of inputs is wrong, or `Model.run` rejects one.
            ModelError: The model does not compile for these inputs.
            DeviceError: A kernel fails to build or launch.
        """
        input_names = list(self.model.compiler.input_types)
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            inputs = _name_inputs(input_names, values)
        arrays = {
            name: onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
            for name, value in inputs.items()
        }
        outputs = self.model.run(arrays)
        if len(outputs) < len({output.name for output in self._outputs}):
            raise ModelError(next(iter(self.model.missing_outputs.values())))
        output_tuple_type = namedtupledict("Outputs", [output.name for output in self._outputs])
        return output_tuple_type(
            *(
                _cast_to_declared_type(outputs[output.name], output.type.tensor_type.elem_type)
                for output in self._outputs
            )
        )


def _name_inputs(names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
    if len(values) != len(names):
        raise InputError(f"inputs has length {len(values)}; expected {len(names)}: {', '.join(map(repr, names))}")
    return dict(zip(names, values, strict=True))


def _cast_to_declared_type(array: np.ndarray, element_type: int) -> np.ndarray:
    is_narrow = element_type and onnx.TensorProto.DataType.Name(element_type).lower() in NARROW_TYPES
    return array.astype(onnx.helper.tensor_dtype_to_np_dtype(element_type)) if is_narrow else array


class StridescopeBackend(Backend):
    @classmethod
    @override
    def prepare(cls, model: onnx.ModelProto, device: Any = None, **options: Any) -> StridescopeBackendRep:
        """Compile `model`.

        Args:
            model: The model to compile.
            device: "CPU", "CUDA" for the best GPU, or any device that `stridescope.compile` accepts. "CPU" selects the
                numpy reference if there is no OpenCL CPU device.
            **options: Keyword arguments of `stridescope.compile`. `rtol` and `atol` are ignored.

        Returns:
            The compiled model, with a `run` method.

        Raises:
            ModelError: The model is invalid or has an unsupported op.
            InputError: An option is invalid.
            DeviceError: The device is unavailable.
        """
        kind = device.split(":")[0] if isinstance(device, str) else None
        device = {"CPU": "cpu" if _has_device("cpu") else "reference", "CUDA": "gpu"}.get(kind or "", device)
        options = {name: value for name, value in options.items() if name not in ("rtol", "atol")}
        return StridescopeBackendRep(compile(import_graph(OnnxFile(model)), device, **options), model.graph.output)

    @classmethod
    @override
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: Any = None, outputs_info: Any = None, **options: Any
    ) -> Any:
        """Run a single node.

        Args:
            node: The node to run.
            inputs: One array for each nonempty name in `node.input`, in that order.
            device: As for `prepare`.
            outputs_info: Ignored, since the output types are inferred.
            **options: As for `prepare`, and `opset_version`. Its default is the latest opset that `onnx` defines for
                the default domain, and 1 for other domains.

        Returns:
            The node's outputs, in a tuple that can also be indexed by output name.

        Raises:
            StridescopeError: As for `run_model`.
        """
        input_names, values = list(filter(None, node.input)), list(map(np.asarray, inputs))
        arrays = _name_inputs(input_names, values)
        input_infos = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        graph = onnx.helper.make_graph(
            [node],
            "node",
            input_infos,
            [onnx.ValueInfoProto(name=output_name) for output_name in node.output if output_name],
        )
        version = options.pop("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid(node.domain, version)])
        return cls.prepare(model, device, **options).run(arrays)

    @classmethod
    @override
    def run_model(cls, model: onnx.ModelProto, inputs: Any, device: Any = None, **options: Any) -> tuple[Any, ...]:
        """Compile `model` and run it once.

        Args:
            model: The model to run.
            inputs: As for `StridescopeBackendRep.run`.
            device: As for `prepare`.
            **options: As for `prepare`.

        Returns:
            The outputs, in a tuple that can also be indexed by output name.

        Raises:
            ModelError: The model is invalid or has an unsupported op.
            InputError: An input or option is invalid.
            DeviceError: The device is unavailable, or a kernel fails to build or launch.
        """
        return cls.prepare(model, device, **options).run(inputs)

    @classmethod
    @override
    def supports_device(cls, device: str) -> bool:
        """Check whether a device type is available.

        Args:
            device: An ONNX device string, such as "CPU" or "CUDA:0". The index is ignored.

        Returns:
            True for "CPU", and for "CUDA" if there is an OpenCL GPU of any vendor.
        """
        kind = device.split(":")[0]
        return kind == "CPU" or (kind == "CUDA" and _has_device("gpu"))


def _has_device(kind: str) -> bool:
    return any(device.target.kind == kind for device in list_devices())


prepare, run_model, run_node = StridescopeBackend.prepare, StridescopeBackend.run_model, StridescopeBackend.run_node
supports_device, is_compatible = StridescopeBackend.supports_device, StridescopeBackend.is_compatible
