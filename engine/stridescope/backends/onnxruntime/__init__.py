"""ONNX Runtime, which runs ONNX models."""

from stridescope.backends.base import Backend, BackendRunner, ProfileFormat, ProfileReader


def _import_runner() -> BackendRunner:
    from stridescope.backends.onnxruntime import runner

    return runner


def _import_profile_reader() -> ProfileReader:
    from stridescope.backends.onnxruntime import profile

    return profile


OPTIMIZED_MODEL = ProfileFormat(
    kind="saved run of ONNX Runtime",
    suffix=".onnx",
    signature=None,
    stage_name="onnxruntime-optimized",
    policies_by_device_kind={},
    import_reader=_import_profile_reader,
    timing_signature=rb'"cat"\s*:\s*"Session"',
)
BACKEND = Backend("onnxruntime", "ONNX Runtime", _import_runner, OPTIMIZED_MODEL)
