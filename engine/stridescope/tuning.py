"""Autotuning of the tile size of each convolution and matmul.

Candidates are timed within full runs of the model, so that the caches are in a realistic state. Round k gives every
kernel its k-th best tile by estimated cost.
"""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from stridescope.codegen.contraction import Contraction
from stridescope.codegen.gemm import TiledGemm, rank_tiles
from stridescope.codegen.kernel_spec import build_invocations
from stridescope.codegen.registry import KERNELS
from stridescope.codegen.writer import KernelWriter
from stridescope.debug.error_metrics import has_no_finite_value
from stridescope.debug.verify import verify_outputs
from stridescope.document import TuningResult
from stridescope.errors import DeviceError
from stridescope.files import open_atomic
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ir.types import Array
from stridescope.messages import ProgressGenerator, ProgressMessage, run_to_completion
from stridescope.plan import Plan
from stridescope.runtime.device import Device
from stridescope.runtime.timing import measure_runs
from stridescope.runtime.tuning_cache import load_tuning
from stridescope.session.session import Session
from stridescope.target import Tuning

type TilesByProblem = Mapping[str, tuple[int, ...]]
DEFAULT_ROUND_COUNT = 8
_MAX_TIME_RATIO = 0.97
"""A candidate replaces the best tile only below this fraction of its time, so that noise does not decide."""


class TileCandidates(NamedTuple):
    tiles: list[tuple[int, ...]]
    """In order of estimated cost. The first is the default."""
    node_ids: list[str]


@dataclass(frozen=True)
class TuningTrial:
    plan: Plan
    latency_ms: float
    outputs: dict[str, Array]
    kernel_times_us: dict[str, float]
    """By tuning key, summed over the nodes that share it."""


def build_search_space(plan: Plan, inputs: Mapping[str, Array]) -> dict[str, TileCandidates]:
    """Return the candidate tiles, and the nodes that would use them, by tuning key."""
    kernels = {kernel.name: kernel for kernel in KERNELS if isinstance(kernel, TiledGemm)}
    target = plan.device.target
    # Data-dependent sizes get a placeholder value.
    sizes = SymbolBindings(plan.bind_inputs(inputs).sizes.values, default=32)
    search_space: dict[str, TileCandidates] = {}
    for node in plan.graph:
        if kernel := kernels.get(node.kernel or ""):
            variants = kernel.get_variants(build_invocations(plan.graph, node)[0].spec, target)
            spec = next(spec for spec, condition in variants if sizes(condition))
            problem = kernel.create_problem(Contraction.from_writer(KernelWriter(spec, target)))
            if (key := kernel.format_tuning_key(problem)) not in search_space:
                search_space[key] = TileCandidates(rank_tiles(kernel, problem, target), [])
            search_space[key].node_ids.append(node.id)
    return search_space


def compile_with_tiles(session: Session, device: Device, tiles: TilesByProblem) -> Plan:
    tuned_device = replace(device, target=replace(device.target, tuning=Tuning(tiles)))
    return session.clone_with_options(replace(session.options, device=tuned_device)).prepare_run().plan


def run_trial(plan: Plan, inputs: Mapping[str, Array]) -> TuningTrial:
    outputs = plan.run(inputs)
    measurement = measure_runs(lambda trace: plan.run(inputs, trace))
    node_times = measurement.nodes
    kernel_times_us = {
        key: sum(node_times[node_id][1] for node_id in node_ids if node_id in node_times)
        for key, (_, node_ids) in build_search_space(plan, inputs).items()
    }
    return TuningTrial(plan, measurement.timing["latency_ms"], outputs, kernel_times_us)


def is_correct(trial: TuningTrial, baseline: TuningTrial, inputs: Mapping[str, Array]) -> bool:
    """Whether the trial's outputs equal those of the default tiles, or else pass verification."""
    outputs = baseline.outputs.items()
    if all(
        np.array_equal(trial.outputs[name], expected, equal_nan=True) and not has_no_finite_value(expected)
        for name, expected in outputs
    ):
        return True
    return run_to_completion(verify_outputs(trial.plan, inputs, trial.outputs))


def tune_tiles(session: Session, round_count: int = DEFAULT_ROUND_COUNT) -> ProgressGenerator[TuningResult]:
    """Time the candidate tiles, and save the fastest to the device's tuning cache.

    Args:
        session: The model and the inputs at which to time it.
        round_count: The number of candidates to try for each kernel. A round that fails verification is discarded.

    Returns:
        The latencies before and after tuning, and the path of the cache file.

    Raises:
        DeviceError: The device is the numpy reference, or the cache directory is not writable.
    """
    plan, inputs = session.prepare_run()
    device = plan.device
    path = device.tuning_path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as cause:
        raise DeviceError(f"cannot write the tuning cache in {path.parent}: {cause.strerror}") from cause
    search_space = build_search_space(plan, inputs)
    best: dict[str, tuple[float, tuple[int, ...]]] = {}
    baseline, rejected_count = None, 0
    for round_index in range(max(round_count, 1) if search_space else 1):
        yield ProgressMessage("Tuning", round_index, round_count)
        tiles = {
            key: candidates[min(round_index, len(candidates) - 1)] for key, (candidates, _) in search_space.items()
        }
        trial = run_trial(compile_with_tiles(session, device, tiles), inputs)
        baseline = baseline or trial
        if not is_correct(trial, baseline, inputs):
            rejected_count += 1
            continue
        for key, time_us in trial.kernel_times_us.items():
            if key not in best or time_us < best[key][0] * _MAX_TIME_RATIO:
                best[key] = time_us, tiles[key]
    assert baseline is not None
    improved_tiles = {key: tile for key, (_, tile) in best.items() if tile != search_space[key].tiles[0]}
    final_trial = run_trial(compile_with_tiles(session, device, improved_tiles), inputs) if improved_tiles else baseline
    if final_trial.latency_ms >= baseline.latency_ms or not is_correct(final_trial, baseline, inputs):
        improved_tiles, final_trial = {}, baseline
    other_tiles = {key: tile for key, tile in load_tuning(path).tiles.items() if key not in search_space}
    with open_atomic(path) as file:
        file.write(json.dumps(other_tiles | improved_tiles, indent=1).encode())
    return TuningResult(
        device=device.name,
        before_ms=baseline.latency_ms,
        after_ms=final_trial.latency_ms,
        kernels=len(search_space),
        improved=len(improved_tiles),
        rejected_rounds=rejected_count,
        file=str(path),
    )
