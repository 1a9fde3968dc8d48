"""An accuracy analysis, whose steps run on demand and are kept for later requests."""

import math
from functools import cached_property
from pathlib import Path

from stridescope.accuracy.comparison import Comparison, compare_models
from stridescope.accuracy.findings import list_findings
from stridescope.accuracy.fix import ModelFixer
from stridescope.accuracy.layers import Layer, has_body
from stridescope.accuracy.model_pair import ModelPair
from stridescope.accuracy.runners import EngineRunner, ModelRunner
from stridescope.accuracy.runtime_precision import inspect_runtime_precision
from stridescope.accuracy.samples import SampleSource
from stridescope.accuracy.sensitivity import MixedPrecisionEvaluator, build_sensitivity_record, measure_gains
from stridescope.accuracy_records import AccuracyReport, FixRecord, RuntimePrecision
from stridescope.debug.oracle import is_onnx_file
from stridescope.errors import InputError
from stridescope.files import check_output_path
from stridescope.importers import ModelSource, iterate_model_files
from stridescope.messages import ProgressGenerator, ProgressMessage
from stridescope.options import Options
from stridescope.runtime.stepping import has_random_nodes

_MAX_BASE_GAP_DB = 3
_MAX_MEANINGFUL_SQNR_DB = 90
"""Above this, the order of f32 additions decides the SQNR."""
_RANDOM_INPUTS_NOTICE = (
    "The inputs are random, which says little about quantization: its ranges were calibrated on real data."
    " Give real samples as inputs, in a .npz file or a directory of them."
)


class AccuracyAnalysis:
    """Compares a candidate with a reference. The models load at the first call of `build_report`."""

    def __init__(
        self,
        reference: ModelSource,
        reference_options: Options,
        candidate: ModelSource,
        candidate_options: Options,
        samples: SampleSource,
    ) -> None:
        self._sources, self._options = (reference, candidate), (reference_options, candidate_options)
        self._samples = samples
        self._comparison: Comparison | None = None
        self._runtime: RuntimePrecision | None = None
        self._gains: dict[Layer, float] | None = None
        self._base_sqnr_db: float | None = None
        """The SQNR that the gains are relative to."""

    @cached_property
    def _models(self) -> ModelPair:
        reference, candidate = map(ModelRunner.from_source, self._sources, self._options)
        return ModelPair(reference, candidate, self._samples)

    @cached_property
    def _evaluator(self) -> MixedPrecisionEvaluator:
        return MixedPrecisionEvaluator(self._models)

    def list_input_files(self) -> list[str]:
        """Return the files that no output may overwrite."""
        model_files = [path for source in self._sources for path in iterate_model_files(source)]
        return model_files + self._models.samples.list_files()

    def build_report(
        self, ranks_layers: bool = False, min_sqnr_db: float | None = None, output_path: Path | None = None
    ) -> ProgressGenerator[AccuracyReport]:
        """Compare the models, and optionally rank their layers and write a mixed-precision model.

        Args:
            ranks_layers: Whether to measure each layer's sensitivity. With `min_sqnr_db`, also select layers.
            min_sqnr_db: The SQNR that every scored output must reach.
            output_path: The .onnx file that receives a model which reaches `min_sqnr_db`.

        Raises:
            InputError: The models do not correspond, or a sample or an argument is invalid.
            ModelError: A model cannot be read or does not compile.
            DeviceError: A device or an engine is unavailable.
        """
        if min_sqnr_db is not None and not math.isfinite(min_sqnr_db):
            raise InputError(f"min_sqnr_db must be a finite number, not {min_sqnr_db}")
        yield ProgressMessage("Matching tensors")
        if output_path:
            self._validate_output(output_path, min_sqnr_db)
        models = self._models
        if self._comparison is None:
            # Timing comes first, while no other loaded model competes for the processor.
            self._runtime = yield from inspect_runtime_precision(models)
            self._comparison = yield from compare_models(models)
        if self._gains is None and (ranks_layers or output_path):
            self._gains = yield from measure_gains(self._evaluator, models.partition.layers)
            self._base_sqnr_db = yield from self._evaluator.measure_sqnr(frozenset(), "Ranking layers")
        report = self._assemble_report(self._comparison)
        if min_sqnr_db is not None:
            report["min_sqnr_db"], report["passed"] = min_sqnr_db, report["output_sqnr_db"] >= min_sqnr_db
            if output_path or (ranks_layers and not report["passed"]):
                report["fix"] = fix = yield from self._fix_model(min_sqnr_db, output_path)
                report["passed"] = fix["path"] is not None
        return report

    def _validate_output(self, output_path: Path, min_sqnr_db: float | None) -> None:
        if min_sqnr_db is None:
            raise InputError(f"writing {output_path} needs a minimum SQNR to reach")
        if not all(map(is_onnx_file, self._sources)):
            raise InputError(
                "a mixed-precision model can be written only if both models are ONNX files; rank the layers with a"
                " minimum SQNR and no output file, to get the list for NNCF's ignored_scope"
            )
        _, candidate_options = self._options
        if candidate_options.precision != "f32" and isinstance(self._models.candidate.runner, EngineRunner):
            raise InputError(
                f"the precision {candidate_options.precision} of {candidate_options.engine} is a setting, which an"
                " ONNX file cannot hold; omit the output file to get the list of layers"
            )
        check_output_path(output_path, [".onnx"], self.list_input_files())

    def _fix_model(self, target_db: float, output_path: Path | None) -> ProgressGenerator[FixRecord]:
        fixer = ModelFixer(self._models, self._evaluator, list(self._gains or ()))
        if output_path:
            return (yield from fixer.write_model(target_db, output_path, self.list_input_files()))
        return (yield from fixer.select_layers(target_db))[1]

    def _assemble_report(self, comparison: Comparison) -> AccuracyReport:
        models, gains = self._models, self._gains
        output_sqnr_db = min(output["sqnr_db"] for output in comparison.outputs if output["is_scored"])
        return AccuracyReport(
            reference=models.reference.runner.build_record(),
            candidate=models.candidate.runner.build_record(),
            subject="reference",
            sample_count=len(models.samples),
            has_random_inputs=models.samples.has_random_inputs,
            notices=self._list_notices(output_sqnr_db),
            output_sqnr_db=output_sqnr_db,
            outputs=comparison.outputs,
            tensors=comparison.tensors,
            weights=comparison.weights,
            findings=list_findings(comparison.tensors, comparison.weights),
            sensitivity=None if gains is None else [build_sensitivity_record(*item) for item in gains.items()],
            min_sqnr_db=None,
            passed=None,
            fix=None,
            runtime=self._runtime,
        )

    def _list_notices(self, output_sqnr_db: float) -> list[str]:
        models = self._models
        notices = [_RANDOM_INPUTS_NOTICE] if models.samples.has_random_inputs else []
        for name, array in models.samples.first.items():
            if name.endswith("attention_mask") and array.ndim == 2 and not array.all():
                notices.append(
                    f"{name} marks padding, and the errors include the padded positions. Prefer unpadded samples."
                )
        for runner in (models.reference.runner, models.candidate.runner):
            if isinstance(runner, EngineRunner) and not runner.can_load_subgraphs:
                notices.append(
                    f"Single layers of an IR cannot be loaded into {runner.engine_session.backend.title}, so local"
                    " errors, recomputed tensors and sensitivity come from Stridescope's own engine."
                )
            elif not isinstance(runner, EngineRunner):
                notices += runner.session.compiler.device_selection[1]
            notices += runner.list_limitations(models.samples.first)
        if has_random_nodes(models.reference.runner.get_plan(models.samples.first).graph):
            notices.append("The model draws random numbers, which differ between runs, and the errors include that.")
        if names := [node.name for node in models.candidate.graph.graph if has_body(node)]:
            notices.append(
                f"A branch or loop, such as {names[0]!r}, is compared only at its results, and counts as one layer."
            )
        if self._base_sqnr_db is not None:
            low_db, high_db = sorted((self._base_sqnr_db, output_sqnr_db))
            if low_db < _MAX_MEANINGFUL_SQNR_DB and high_db - low_db > _MAX_BASE_GAP_DB:
                notices.append(
                    f"Run layer by layer, the candidate has {self._base_sqnr_db:.1f} dB at the output, and as a whole"
                    f" {output_sqnr_db:.1f} dB. The ranking does not explain that difference."
                )
        return list(dict.fromkeys(notices))
