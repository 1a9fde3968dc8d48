import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import stridescope
from stridescope.errors import DeviceError, InputError
from stridescope.messages import run_to_completion
from stridescope.options import InputSpec, Options
from stridescope.reports.recording import pause_gc
from stridescope.runtime import device_selection, tuning_cache
from stridescope.runtime.device import REFERENCE
from stridescope.session.session import Session
from stridescope.tuning import build_search_space, tune_tiles
from support import get_device

TABLE = np.random.default_rng(0).standard_normal((10, 8), np.float32)


def build_embedding_graph():
    builder = stridescope.Builder()
    rows = builder.gather(builder.constant(TABLE), builder.input("ids", ["batch", (1, 6)], "i64"))
    return builder.graph(y=builder.matmul(rows, TABLE.T))


@pytest.fixture(scope="module", params=[None, "gpu"])
def model(request):
    return stridescope.compile(build_embedding_graph(), device=get_device(request.param))


def test_outputs_are_not_overwritten_by_later_runs(model):
    results = [model.run({"ids": [[index, -1]]})["y"] for index in range(10)]
    for index, result in enumerate(results):
        np.testing.assert_allclose(result[0], TABLE[[index, -1]] @ TABLE.T, atol=1e-5)


def test_concurrent_runs_are_serialized(model):
    ids = [np.full((1 + index % 3, 1 + index % 5), index % 10, np.int32) for index in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for input_ids, outputs in zip(ids, pool.map(lambda array: model.run({"ids": array}), ids), strict=True):
            np.testing.assert_allclose(outputs["y"], TABLE[input_ids] @ TABLE.T, atol=1e-5)


INVALID_INPUTS = {
    "missing": ({}, r"input 'ids' is missing; expected i64 \[batch, ids:1\]"),
    "unknown": ({"id": [[1]]}, "no input 'id'; it has 'ids'"),
    "rank": ({"ids": [1]}, r"input 'ids' has shape \[1\]; expected \[batch, ids:1\]"),
    "bounds": ({"ids": [[1] * 7]}, r"in 1\.\.6"),
    "fractions": ({"ids": [[0.5]]}, "float64 values that do not fit"),
    "index": ({"ids": [[10]]}, r"input 'ids' gives an index out of range .* \[10, 8\]"),
}


@pytest.mark.parametrize(("inputs", "message"), INVALID_INPUTS.values(), ids=INVALID_INPUTS.keys())
def test_invalid_inputs_are_reported_and_the_next_run_succeeds(model, inputs, message):
    with pytest.raises(InputError, match=message):
        model.run(inputs)
    assert model.run({"ids": [[9]]})["y"].shape == (1, 1, 10)


def test_the_report_follows_the_last_run_and_has_measured_times(model):
    model.run({"ids": [[1, 2, 3]] * 2})
    report = model.report()
    [matmul] = [node for node in report["nodes"] if node["op"] == "MatMul"]
    assert (matmul["outputs"][0]["shape"], matmul["runs_on"]) == ([2, 3, 10], "device")
    assert matmul["time_us"] > 0
    assert report["summary"]["kernel_launches"] == 2


def test_random_indices_are_in_range():
    ids = (
        Session.from_source(build_embedding_graph(), Options(), InputSpec(dims={"batch": 50}))
        .prepare_run()
        .inputs["ids"]
    )
    assert (ids.shape, ids.min(), ids.max()) == ((50, 6), 0, 9)


def test_cloned_session_shares_the_plan_but_not_the_inputs():
    session = Session.from_source(build_embedding_graph(), Options("reference"), InputSpec(dims={"batch": 2}))
    clone = session.clone_with_inputs({"ids": np.array([[1, 2, 3]])})
    assert clone.prepare_run().plan is session.prepare_run().plan
    assert (clone.prepare_run().inputs["ids"].shape, clone.has_random_inputs) == ((1, 3), False)
    assert (session.prepare_run().inputs["ids"].shape, session.has_random_inputs) == ((2, 6), True)


def test_a_device_that_cannot_build_is_skipped(monkeypatch):
    broken = replace(get_device(), id="gpu:9")
    broken.__dict__["probe_error"] = "no compiler"
    monkeypatch.setattr(device_selection, "list_devices", lambda: (broken, REFERENCE))
    with pytest.warns(UserWarning) as recorded_warnings:
        model = stridescope.compile(build_embedding_graph())
    assert [
        "skipped: no compiler" in str(recorded_warnings[0].message),
        "install" in str(recorded_warnings[1].message),
    ] == [True, True]
    assert "numpy reference" in model.device
    np.testing.assert_allclose(model.run({"ids": [[3]]})["y"][0, 0], TABLE @ TABLE[3], atol=1e-5)
    with pytest.raises(DeviceError, match="does not work: no compiler"):
        stridescope.compile(build_embedding_graph(), device="gpu:9")
    with pytest.raises(DeviceError, match="no device matches 'tpu'"):
        stridescope.compile(build_embedding_graph(), device="tpu")


def test_tuning_stores_only_candidates_and_ignores_a_corrupt_file(monkeypatch, tmp_path):
    monkeypatch.setattr(tuning_cache.platformdirs, "user_cache_path", lambda name: tmp_path)
    session = Session.from_source(build_embedding_graph(), Options(get_device().id), InputSpec())
    result = run_to_completion(tune_tiles(session, round_count=3))
    assert (result["kernels"], result["rejected_rounds"]) == (1, 0)
    stored_tiles, search_space = (
        tuning_cache.load_tuning(get_device().tuning_path).tiles,
        build_search_space(*session.prepare_run()),
    )
    assert len(stored_tiles) == result["improved"]
    assert all(tile in search_space[name].tiles for name, tile in stored_tiles.items())
    Path(result["file"]).write_text("[1, 2")
    assert tuning_cache.load_tuning(get_device().tuning_path).tiles == {}


def test_dropping_a_model_frees_its_plan_without_a_collection():
    builder = stridescope.Builder()
    model = stridescope.compile(builder.graph(y=builder.elementwise("relu", builder.input("x", [4]))))
    with pause_gc():
        model.run({"x": np.ones(4, np.float32)})
        [plan] = map(weakref.ref, model.compiler.plans.values())
        del model
        assert plan() is None
