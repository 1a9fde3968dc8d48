"""Which model is the reference, where the user has not said so."""

from dataclasses import replace

from stridescope.errors import InputError
from stridescope.options import ENGINE_FEATURES, Options


def choose_default_options(reference: Options, candidate: Options) -> tuple[Options, Options]:
    """Return the options under which one model is compared with itself. If they are equal, f32 is against f16."""
    if reference != candidate:
        return reference, candidate
    if "f16" not in ENGINE_FEATURES[reference.engine].precisions:
        raise InputError("there is nothing to compare the model with; give a candidate model, or another engine for it")
    precision = "f16" if candidate.precision == "f32" else candidate.precision
    return replace(reference, precision="f32"), replace(candidate, precision=precision)
