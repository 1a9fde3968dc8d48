"""The Python API of the accuracy analysis."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from stridescope.accuracy.analysis import AccuracyAnalysis
from stridescope.accuracy.roles import choose_default_options
from stridescope.accuracy_records import AccuracyReport
from stridescope.importers import ModelSource
from stridescope.messages import run_to_completion
from stridescope.options import OWN_ENGINE, InputSpec, Options


def analyze_accuracy(
    reference: ModelSource,
    candidate: ModelSource | None = None,
    inputs: str | os.PathLike[str] | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    *,
    sensitivity: bool = False,
    min_sqnr_db: float | None = None,
    output_path: str | os.PathLike[str] | None = None,
    engine: str = OWN_ENGINE,
    device: str | None = None,
    optimization_level: str = "all",
    b_engine: str | None = None,
    b_device: str | None = None,
    b_precision: str = "f32",
) -> AccuracyReport:
    """Compare the values of a quantized or f16 model with those of its float reference, in this process.

    Args:
        reference: The path of the float model.
        candidate: The path of the model under test. By default `reference`, which then runs in f16 unless a `b_`
            argument makes it differ.
        inputs: Arrays by input name, a list of such samples, a .npz file, or a directory of them. Omitted inputs are
            random, with a warning.
        sensitivity: Whether to rank the layers by the gain from keeping each one in float.
        min_sqnr_db: The SQNR that every float output must reach. The result's "passed" says whether it does.
        output_path: The .onnx file that receives a mixed-precision model which reaches `min_sqnr_db`.
        engine: "opencl" for Stridescope's own, "onnxruntime" or "openvino".
        device: One of the engine's devices. None selects the best.
        optimization_level: For ONNX Runtime: "disabled", "basic", "extended" or "all".
        b_engine: The candidate's engine, if it differs.
        b_device: The candidate's device, if it differs.
        b_precision: The candidate's precision: "f32", "f16" or, for OpenVINO, "bf16".

    Returns:
        The object that `stridescope accuracy --json` prints, as described in docs/quantization.md.

    Raises:
        InputError: The models' inputs or outputs do not correspond, or a sample or an argument is invalid.
        ModelError: A model cannot be read or does not compile.
        DeviceError: A device or an engine is unavailable.
    """
    options = Options(device, engine=engine, optimization_level=optimization_level)
    b_options = options.with_engine(b_engine or engine)
    b_options = replace(b_options, device=b_device or b_options.device, precision=b_precision)
    if candidate is None:
        candidate, (options, b_options) = reference, choose_default_options(options, b_options)
    samples = (
        InputSpec(None if inputs is None else os.fspath(inputs))
        if isinstance(inputs, str | os.PathLike | None)
        else inputs
    )
    analysis = AccuracyAnalysis(reference, options, candidate, b_options, samples)
    path = None if output_path is None else Path(output_path)
    report = run_to_completion(analysis.build_report(sensitivity, min_sqnr_db, path))
    for notice in report["notices"]:
        warnings.warn(notice, stacklevel=2)
    return report
