"""Bisection over an engine's passes by evaluating the model after each in numpy, where none can be disabled."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from stridescope.backends.engine import PassModelSaver
from stridescope.debug.fault_search import find_first_faulty
from stridescope.debug.output_checks import OutputChecker
from stridescope.engines.session import EngineSession
from stridescope.errors import StridescopeError
from stridescope.files import create_scratch_directory
from stridescope.ir.types import Array
from stridescope.messages import ProgressGenerator, ProgressMessage
from stridescope.options import Options
from stridescope.session.session import Session


class PassEvaluation(NamedTuple):
    faulty_pass: str | None
    """The pass after which the model is wrong, and before which it is right."""
    last_correct_pass: str | None
    trial_count: int


def find_faulty_pass(session: EngineSession) -> ProgressGenerator[PassEvaluation | None]:
    """Return None if the engine saves no models, or if its outputs do not show the fault."""
    if not isinstance(saver := session.model, PassModelSaver):
        return None
    checker = OutputChecker(*session.reference.prepare_run())
    if (yield from _are_outputs_correct(checker, session.run_model())):
        return None
    yield ProgressMessage(f"Loading {session.backend.title}'s passes")
    names = [engine_pass.name for engine_pass in session.model.iterate_passes(session.inputs) if engine_pass.graph]
    verdicts: dict[str, bool | None] = {}

    def is_correct_after(pass_count: int) -> ProgressGenerator[bool]:
        if not pass_count:
            return True
        yield ProgressMessage(f"Evaluating the model after {(name := names[pass_count - 1])}")
        outputs = _evaluate_model_after(saver, name, session.inputs)
        is_comparable = outputs is not None and outputs.keys() >= checker.expected.keys()
        verdicts[name] = (yield from _are_outputs_correct(checker, outputs or {})) if is_comparable else None
        return bool(verdicts[name])

    # The last suspect is the engine's final graph. A model that numpy cannot evaluate bounds the search as a wrong one.
    index = (yield from find_first_faulty(len(names) + 1, is_correct_after)) or 0
    is_wrong = index < len(names) and verdicts[names[index]] is False
    return PassEvaluation(names[index] if is_wrong else None, names[index - 1] if index else None, len(verdicts))


def _are_outputs_correct(checker: OutputChecker, outputs: Mapping[str, Array]) -> ProgressGenerator[bool]:
    compared = {name: outputs[name] for name in checker.expected if name in outputs}
    return not (yield from checker.compare_with_oracle(checker.expected, compared, False))


def _evaluate_model_after(
    saver: PassModelSaver, pass_name: str, inputs: Mapping[str, Array]
) -> Mapping[str, Array] | None:
    """Return None if the model has an op that is internal to the engine."""
    with create_scratch_directory() as directory:
        try:
            if path := saver.save_model_after(pass_name, Path(directory)):
                session = Session.from_source(path, Options(device="reference"), dict(inputs))
                return OutputChecker(*session.prepare_run()).expected
        except StridescopeError:
            pass
    return None
