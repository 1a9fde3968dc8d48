"""Writes a mixed-precision model that reaches a target SQNR, and confirms it with the file itself."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import util
from pathlib import Path

from stridescope.accuracy.layers import Layer, ModelPartition
from stridescope.accuracy.metrics import ErrorAccumulator
from stridescope.accuracy.mixed_model import build_mixed_model
from stridescope.accuracy.model_pair import ModelPair
from stridescope.accuracy.onnx_writer import get_data_path, save_model
from stridescope.accuracy.runners import ModelRunner, Sample
from stridescope.accuracy.selection import select_float_layers
from stridescope.accuracy.sensitivity import LayerSet, MixedPrecisionEvaluator
from stridescope.accuracy_records import FixRecord, ModelCost
from stridescope.backends.registry import BACKENDS
from stridescope.files import check_not_input, create_temporary_directory, open_atomic
from stridescope.importers import iterate_model_files
from stridescope.importers.native_model import resolve_native_model
from stridescope.ir.graph import Node
from stridescope.ir.types import Array, is_float
from stridescope.messages import ProgressGenerator, ProgressMessage
from stridescope.options import ENGINE_FEATURES, OWN_ENGINE, Options
from stridescope.session.benchmark import measure_latency

_MAX_ATTEMPT_COUNT = 6
_MIN_MARGIN_STEP_DB = 0.1
_MIN_SATURATION_LOSS_DB = 0.5
_LATENCY_SECONDS = 0.5


class ModelFixer:
    """Selects layers with `evaluator`. `ranked_layers` are all layers, by descending gain."""

    def __init__(self, models: ModelPair, evaluator: MixedPrecisionEvaluator, ranked_layers: Sequence[Layer]) -> None:
        self._models, self._evaluator, self._ranked_layers = models, evaluator, ranked_layers

    def select_layers(self, target_db: float) -> ProgressGenerator[tuple[LayerSet, FixRecord]]:
        """Return the layers that reach `target_db`, or all of them if none do, with a record that has no file."""
        evaluator, layers = self._evaluator, frozenset(self._ranked_layers)
        reachable_db = yield from evaluator.measure_sqnr(layers, "Choosing layers")
        if reachable_db >= target_db:
            layers = yield from select_float_layers(evaluator, self._ranked_layers, target_db)
        selected = [layer for layer in self._ranked_layers if layer in layers]
        nodes = [node for layer in selected for node in _list_excluded_nodes(self._models.partition, layer)]
        return layers, FixRecord(
            path=None,
            reachable_sqnr_db=reachable_db,
            sqnr_db=(yield from evaluator.measure_sqnr(layers, "Choosing layers")),
            float_nodes=[layer.name for layer in selected],
            layer_count=len(self._ranked_layers),
            nodes_to_exclude=list(dict.fromkeys(node.name for node in nodes)),
            op_block_list=sorted({node.op.title.rpartition(".")[2] for node in nodes}),
            confirmed_on=None,
            before=None,
            after=None,
        )

    def write_model(self, target_db: float, output_path: Path, input_paths: list[str]) -> ProgressGenerator[FixRecord]:
        """Write the model unless `target_db` is unreachable, in the analysis or in the confirmation."""
        layers, record = yield from self.select_layers(target_db)
        if record["sqnr_db"] < target_db:
            return record
        models, options = self._models, self._choose_confirming_options()
        reference = _load_runner(models.reference.runner, options)
        with create_temporary_directory(output_path) as directory:
            path, search_target_db = Path(directory, output_path.name), target_db
            for attempt_index in range(_MAX_ATTEMPT_COUNT + 1):
                yield ProgressMessage(f"Writing {output_path.name}")
                paths = self._save_model(layers, path)
                after = yield from self._measure_cost(reference, ModelRunner.from_source(path, options))
                if after["sqnr_db"] >= target_db or len(layers) == record["layer_count"]:
                    break
                # The engine rounds differently from the analysis, so the search has to aim higher by the difference.
                shortfall_db = max(target_db - after["sqnr_db"], _MIN_MARGIN_STEP_DB * 2**attempt_index)
                search_target_db = max(search_target_db, record["sqnr_db"]) + shortfall_db
                is_last = attempt_index == _MAX_ATTEMPT_COUNT - 1
                layers, record = yield from self.select_layers(float("inf") if is_last else search_target_db)
            record["confirmed_on"], record["after"] = ENGINE_FEATURES[options.engine].title, after
            record["before"] = yield from self._measure_cost(reference, self._load_original(options, directory))
            if after["sqnr_db"] < target_db:
                return record | {"reachable_sqnr_db": after["sqnr_db"]}
            for written_path in paths:
                check_not_input(destination := output_path.with_name(written_path.name), input_paths)
                with written_path.open("rb") as source, open_atomic(destination) as file:
                    shutil.copyfileobj(source, file)
        return record | {"path": str(output_path)}

    def _choose_confirming_options(self) -> Options:
        options = self._models.candidate.runner.options
        if options.engine == "onnxruntime":
            return options
        if util.find_spec("onnxruntime"):
            return Options(engine="onnxruntime")
        return Options(options.device) if options.engine == OWN_ENGINE else options

    def _save_model(self, float_layers: LayerSet, path: Path) -> list[Path]:
        get_data_path(path).unlink(missing_ok=True)
        template = self._models.candidate.runner.onnx_template
        return save_model(build_mixed_model(self._models.partition, float_layers, template), path)

    def _load_original(self, options: Options, directory: str) -> ModelRunner:
        """A candidate that only its precision makes f16 has no file of its own, so one is written."""
        runner = self._models.candidate.runner
        if runner.options.precision == "f32":
            return _load_runner(runner, options)
        Path(directory, "original").mkdir()
        self._save_model(frozenset(), path := Path(directory, "original", "model.onnx"))
        return ModelRunner.from_source(path, options)

    def _measure_cost(self, reference: ModelRunner, runner: ModelRunner) -> ProgressGenerator[ModelCost]:
        first, source = self._models.samples.first, runner.session.source
        sqnr_db, saturated_sqnr_db = (yield from self._measure_sqnr(reference, runner.run_model)), None
        latency_ms = measure_latency(lambda: runner.run_model(first), _LATENCY_SECONDS).median_ms
        # The choice of layers must not depend on this CPU, unless the user asked for the analysis of this engine.
        if runner.options != self._models.candidate.runner.options and runner.list_limitations(first):
            run_exactly = partial(
                BACKENDS[runner.options.engine].import_runner().run_model, resolve_native_model(Path(str(source)))
            )
            exact_sqnr_db = yield from self._measure_sqnr(
                reference, lambda sample: run_exactly(runner.convert_sample(sample), ())
            )
            if exact_sqnr_db > sqnr_db + _MIN_SATURATION_LOSS_DB:
                sqnr_db, saturated_sqnr_db = exact_sqnr_db, sqnr_db
        byte_count = sum(map(os.path.getsize, iterate_model_files(source)))
        return ModelCost(sqnr_db=sqnr_db, saturated_sqnr_db=saturated_sqnr_db, bytes=byte_count, latency_ms=latency_ms)

    def _measure_sqnr(
        self, reference: ModelRunner, run_model: Callable[[Sample], Mapping[str, Array]]
    ) -> ProgressGenerator[float]:
        samples = self._models.samples
        errors = {name: ErrorAccumulator() for name in self._models.scored_outputs}
        for index, sample in enumerate(samples):
            yield ProgressMessage("Confirming", index, len(samples))
            expected, actual = reference.run_model(sample), run_model(sample)
            for name, error in errors.items():
                error.add_values(expected[name], actual[name])
        return min(error.sqnr_db for error in errors.values())


def _load_runner(runner: ModelRunner, options: Options) -> ModelRunner:
    return runner if runner.options == options else ModelRunner.from_source(runner.session.source, options)


def _list_excluded_nodes(partition: ModelPartition, layer: Layer) -> list[Node]:
    """Return the nodes of the reference that a quantizer must skip, to leave `layer` in float."""
    first, last = layer.pairs[0], layer.pairs[-1]
    sources = (partition.pairs_by_candidate_port[port].candidate.family for port in first.candidate.inputs)
    is_quantized_op = first.has_matrix_weights or (
        first.candidate.inputs and all(family.conversions for family in sources)
    )
    if is_quantized_op or not (last.quantizer and last.candidate.family.conversions):
        return [node for pair in layer.pairs for node in pair.reference.operators if is_float(node.type.dtype)]
    # The output of a float op is quantized only because quantized ops read it.
    ports = set(last.candidate.family.members[1:])
    return [pair.reference.main_node for pair in partition.pairs if not ports.isdisjoint(pair.candidate.inputs)]
