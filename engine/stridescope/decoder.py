"""Decoding step by step, with the key-value cache kept on the device."""

import threading
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stridescope.compiler import Compiler
from stridescope.errors import InputError, ModelError
from stridescope.ir import dims
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import DTYPES, Array
from stridescope.passes.resident_cache import FIRST_STAGE, compile_resident_graph, find_cache_tensors
from stridescope.rules.context import PassConfig
from stridescope.runtime.binding import Binder, Binding
from stridescope.runtime.executable import Executable
from stridescope.runtime.executor import DeviceExecutor
from stridescope.runtime.inputs import convert_inputs, infer_dims_from_shapes, infer_symbol_values, require_inputs


class _Prediction(NamedTuple):
    binding: Binding
    previous: Binding
    shapes: dict[str, tuple[int, ...]] | None
    """The input shapes that imply `binding` after `previous`, or None if shapes alone do not."""


class Decoder:
    """Runs a model repeatedly, and feeds its cache outputs back as inputs. `Model.create_decoder` creates it.

    The cache consists of each input that the model extends with a concat and returns. It stays on the device, where
    new tokens are appended in place. Concurrent calls are serialized.
    """

    def __init__(self, compiler: Compiler) -> None:
        if not compiler.device.has_kernels:
            raise InputError(f"a decoder requires an OpenCL device, not {compiler.device.name}")
        graph = compiler.get_plan({}).get_graph_after(FIRST_STAGE)
        if graph.missing_outputs:
            raise ModelError(next(iter(graph.missing_outputs.values())))
        self._tensors = {tensor.input_name: tensor for tensor in find_cache_tensors(graph)}
        if not self._tensors:
            raise ModelError("the model has no cache: no output is a concat of an input and new values")
        config = PassConfig.from_options(compiler.device.target, compiler.options)
        graph = compile_resident_graph(graph, list(self._tensors.values()), config, compiler.options.disabled_passes)
        self._executable = Executable(graph, compiler.device)
        self._binder = Binder(graph, compiler.device.max_allocation_bytes, isolate_buffers=False)
        self._input_types = self._executable.inputs
        self._step_input_types = {name: type for name, type in self._input_types.items() if name not in self._tensors}
        # A cache is dozens of tensors of one shape, so one of each kind determines the sizes.
        names = {
            (graph[tensor.input_id].type.shape, graph[tensor.concat_id].type.shape): name
            for name, tensor in self._tensors.items()
        }
        self._next_shapes = {name: next_shape for (_, next_shape), name in names.items()}
        self._binding: Binding | None = None
        """That of the last run, or None if the cache is empty."""
        self._prediction: _Prediction | None = None
        self._lock = threading.Lock()

    @property
    def cache_names(self) -> list[str]:
        """The names of the inputs that the decoder supplies."""
        return list(self._tensors)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Run the model on new tokens, and append them to the cache.

        Args:
            inputs: Arrays by input name, as for `Model.run`, without the cache. To replace the cache first, include
                all of `cache_names`.

        Returns:
            Newly allocated arrays by output name, without the cache.

        Raises:
            InputError: An input is missing or unknown, does not fit the cache, or gives an index out of range. The
                cache is unchanged, unless `inputs` replaces it: it is then empty.
            DeviceError: A kernel fails to build or launch, or the device is out of memory.
        """
        arrays = convert_inputs(self._input_types, inputs)
        replaces_cache = not self._tensors.keys().isdisjoint(arrays)
        require_inputs(self._input_types if replaces_cache else self._step_input_types, arrays)
        with self._lock:
            if replaces_cache:
                self._binding = None
            binding = self._bind_inputs(arrays, replaces_cache)
            executor = self._executable.prepare_executor()
            assert isinstance(executor, DeviceExecutor)
            increments, self._prediction = self._predict_increments(binding), None
            outputs = executor.run_and_prebind(binding, arrays, increments, partial(self._store_prediction, binding))
            self._binding = binding
        for notice in executor.build_notices:
            warnings.warn(notice, stacklevel=2)
        return outputs

    def _bind_inputs(self, arrays: Mapping[str, Array], replaces_cache: bool) -> Binding:
        shapes, prediction = {name: array.shape for name, array in arrays.items()}, self._prediction
        if prediction and prediction.previous is self._binding and prediction.shapes == shapes:
            return prediction.binding
        if not replaces_cache:
            shapes = self._get_cache_shapes(shapes) | shapes
        sizes = infer_symbol_values(self._input_types, arrays) | infer_dims_from_shapes(self._input_types, shapes)
        if prediction and prediction.binding.sizes.values == sizes:
            return prediction.binding
        return self._binder.bind_growing_sizes(sizes, self._binding)

    def _predict_increments(self, binding: Binding) -> dict[str, int] | None:
        """Return how each size has grown since the last run, or None if there is none or a size has shrunk."""
        if self._binding is None:
            return None
        last_sizes = self._binding.sizes.values
        increments = {name: size - last_sizes.get(name, size) for name, size in binding.sizes.values.items()}
        return increments if min(increments.values(), default=0) >= 0 else None

    def _store_prediction(self, binding: Binding, successor: Binding) -> None:
        self._prediction = _Prediction(successor, binding, self._predict_shapes(successor, binding))

    def _predict_shapes(self, successor: Binding, binding: Binding) -> dict[str, tuple[int, ...]] | None:
        evaluate_shape, types = successor.sizes.evaluate_shape, self._step_input_types
        continues_cache = all(
            evaluate_shape(self._input_types[name].shape) == binding.sizes.evaluate_shape(shape)
            for name, shape in self._next_shapes.items()
        )
        if not continues_cache or any(type.values is not None or not type.is_ranked for type in types.values()):
            return None
        return {name: evaluate_shape(type.shape) for name, type in types.items()}

    def read_cache(self) -> dict[str, Array]:
        """Return a copy of the cache by input name, which `run` and `Model.run` accept. It is {} if empty."""
        with self._lock:
            if (binding := self._binding) is None:
                return {}
            executor = self._executable.executor
            assert isinstance(executor, DeviceExecutor)
            return {
                name: np.array(executor.read_value(binding, tensor.concat_id), DTYPES[self._input_types[name].dtype])
                for name, tensor in self._tensors.items()
            }

    def reset(self) -> None:
        """Empty the cache."""
        with self._lock:
            self._binding = None

    def _get_cache_shapes(self, step_shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        if self._binding:
            return {name: self._binding.sizes.evaluate_shape(shape) for name, shape in self._next_shapes.items()}
        known_sizes, shapes = infer_dims_from_shapes(self._input_types, step_shapes), {}
        for name in self._next_shapes:
            shape = list(self._input_types[name].shape)
            shape[self._tensors[name].axis] = 0
            if unknown := sorted(frozenset().union(*map(dims.find_symbols, shape)) - known_sizes.keys()):
                raise InputError(f"no input determines dim {unknown[0]!r} of {name!r}; include the cache in `inputs`")
            shapes[name] = SymbolBindings(known_sizes).evaluate_shape(shape)
        return shapes
