"""LiteRT, which runs TFLite models. It serves only as an oracle."""

from stridescope.backends.base import Backend, BackendRunner


def _import_runner() -> BackendRunner:
    from stridescope.backends.litert import runner

    return runner


BACKEND = Backend("ai_edge_litert", "LiteRT", _import_runner, model_formats=("tflite",))
