"""TensorRT, of which only saved files are read: trtexec's --exportLayerInfo and --exportProfile."""

from stridescope.backends.base import ProfileFormat, ProfileReader


def _import_profile_reader() -> ProfileReader:
    from stridescope.backends.tensorrt import profile

    return profile


LAYER_INFO = ProfileFormat(
    kind="TensorRT layer file",
    suffix=".json",
    signature=rb'^\W*"(Layers|Bindings|I/O Tensors|Engine Metadata|ProfilingVerbosity)"|"LayerType"\s*:',
    stage_name="tensorrt-engine",
    policies_by_device_kind={},
    import_reader=_import_profile_reader,
    timing_signature=rb'"averageMs"\s*:',
)
