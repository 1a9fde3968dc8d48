"""OpenVINO, which runs ONNX and IR models, and saves runtime graphs."""

from stridescope.backends.base import Backend, BackendRunner, ProfileFormat, ProfileReader


def _import_runner() -> BackendRunner:
    from stridescope.backends.openvino import runner

    return runner


def _import_profile_reader() -> ProfileReader:
    from stridescope.backends.openvino import profile

    return profile


RUNTIME_GRAPH = ProfileFormat(
    kind="runtime graph",
    suffix=".xml",
    signature=b" execTimeMcs=",
    stage_name="openvino-runtime",
    policies_by_device_kind={"gpu": "openvino"},
    import_reader=_import_profile_reader,
)
BACKEND = Backend("openvino", "OpenVINO", _import_runner, RUNTIME_GRAPH, model_formats=("onnx", "openvino"))
