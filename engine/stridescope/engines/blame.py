"""Bisection from a fault of another engine to the pass or rewrite rule that causes it."""

from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace

from stridescope.backends.engine import PassModelSaver
from stridescope.debug.fault_search import find_first_faulty
from stridescope.debug.records import BlameKind, BlameResult
from stridescope.engines.faults import EngineFault, FaultIsolator, find_faults
from stridescope.engines.pass_evaluation import find_faulty_pass
from stridescope.engines.session import EngineSession
from stridescope.errors import ModelError, StridescopeError
from stridescope.messages import ProgressGenerator
from stridescope.options import ENGINE_FEATURES, Options

_MAX_CULPRIT_COUNT = 8
_MAX_ISOLATED_NODE_COUNT = 100


class EngineFaultBisector:
    def __init__(self, session: EngineSession) -> None:
        self._session, self._trial_count = session, 0

    def find_fault(self) -> ProgressGenerator[BlameResult]:
        """Test the user's overrides first, then the precision, then the passes."""
        session, options = self._session, self._session.options
        fault = next(iter((yield from find_faults(session, "Verifying", finds_all=False))), None)
        if fault is None:
            return self._build_result("nothing", None, "Every node agrees with numpy, so there is nothing to blame.")
        if fault.cause == "not-finite":
            return self._build_result("unknown", None, fault.reason)
        if options.overrides and (yield from self._is_fixed(session, fault, replace(options, overrides=()))):
            return self._build_result("override", fault, f"{fault.reason} Without the overrides, that node verifies.")
        if options.precision != "f32" and (
            yield from self._is_fixed(session, fault, replace(options, precision="f32"))
        ):
            return self._build_result("precision", fault, f"{fault.reason} In f32, that node verifies.")
        return (yield from self._blame_passes(fault))

    def _blame_passes(self, fault: EngineFault) -> ProgressGenerator[BlameResult]:
        session, options = self._session, self._session.options
        suspects = self._list_suspects(fault)
        culprits = (yield from self._bisect_neighborhood(fault, suspects)) if suspects else []
        remaining = (yield from self._run_trial(session, options.disable_passes(culprits))) if culprits else None
        if remaining is None or any(map(fault.matches, remaining)):
            culprits = yield from self._find_culprits(session, fault, suspects)
            remaining = (yield from self._run_trial(session, options.disable_passes(culprits))) if culprits else None
        if remaining is None:
            persistence = "It persists with all optional passes disabled." if suspects else "No pass can be disabled."
            return (yield from self._blame_required_passes(fault, f"{fault.reason} {persistence}"))
        reason = f"{session.backend.title}'s {culprits[0]} causes the failure. {fault.reason}"
        if len(culprits) > 1:
            reason += f" With it disabled, the same fault comes from {', then from '.join(culprits[1:])}."
        reason += f" With {'these passes' if len(culprits) > 1 else 'that pass'} disabled, "
        if remaining:
            reason += f"that fault is gone, but {remaining[0].node_id or 'the model'} still fails."
        else:
            reason += "the model verifies."
        code = session.engine.format_disabled_passes(options.disable_passes(culprits).disabled_passes)
        result = self._build_result("pass", fault, reason)
        return result | {"stage": culprits[0], "disabled_passes": culprits, "code": code}

    def _blame_required_passes(self, fault: EngineFault, reason: str) -> ProgressGenerator[BlameResult]:
        kind: BlameKind = "kernel" if fault.cause == "kernel" else "unknown"
        if fault.cause == "crash" or not isinstance(self._session.model, PassModelSaver):
            return self._build_result(kind, fault, reason)
        with (yield from self._open_neighborhood(fault)) or nullcontext(self._session) as session:
            evaluation = yield from find_faulty_pass(session)
        if evaluation is None:
            return self._build_result(kind, fault, reason)
        self._trial_count += evaluation.trial_count
        if name := evaluation.faulty_pass:
            cause = f"{self._session.backend.title}'s {name} causes the failure, and cannot be disabled"
            reason = f"{cause}: in numpy, the model is right before it and wrong after it. {fault.reason}"
            return self._build_result("pass", fault, reason) | {"stage": name}
        if name := evaluation.last_correct_pass:
            reason += f" In numpy, the model is still right after {name}, so the cause is a later step or the kernel."
        return self._build_result(kind, fault, reason)

    def _list_suspects(self, fault: EngineFault) -> list[str]:
        options = self._session.options
        if fault.cause != "crash":
            return self._session.model.list_optional_passes()
        if ENGINE_FEATURES[options.engine].has_optimization_levels:
            options = replace(options, optimization_level="disabled")
        try:
            with closing(self._session.clone_with_options(options)) as session:
                return session.model.list_optional_passes()
        except ModelError:
            return []

    def _bisect_neighborhood(self, fault: EngineFault, suspects: list[str]) -> ProgressGenerator[list[str]]:
        """Bisect on the nodes around the fault, where a trial takes milliseconds instead of loading every weight."""
        if not (neighborhood := (yield from self._open_neighborhood(fault))):
            return []
        with neighborhood as session:
            return (yield from self._find_culprits(session, fault, suspects))

    def _open_neighborhood(self, fault: EngineFault) -> ProgressGenerator[AbstractContextManager[EngineSession] | None]:
        if not fault.origin:
            return None
        isolator = FaultIsolator(self._session, fault)
        neighborhood = yield from isolator.find_neighborhood(_MAX_ISOLATED_NODE_COUNT)
        return isolator.open_session(neighborhood[1]) if neighborhood else None

    def _find_culprits(
        self, session: EngineSession, fault: EngineFault, suspects: list[str]
    ) -> ProgressGenerator[list[str]]:
        """Return the passes that must all be disabled: where one is, a later one may make the same faulty rewrite."""
        culprits: list[str] = []
        while len(culprits) < _MAX_CULPRIT_COUNT:
            options = session.options.disable_passes(culprits)
            if culprits and (yield from self._is_fixed(session, fault, options)):
                return culprits
            names = [name for name in suspects if name not in culprits]
            if (name := (yield from self._bisect_passes(session, fault, options, names))) is None:
                break
            culprits.append(name)
        return []

    def _bisect_passes(
        self, session: EngineSession, fault: EngineFault, options: Options, names: list[str]
    ) -> ProgressGenerator[str | None]:
        index = yield from find_first_faulty(
            len(names), lambda count: self._is_fixed(session, fault, options.disable_passes(names[count:]))
        )
        return None if index is None else names[index]

    def _is_fixed(self, session: EngineSession, fault: EngineFault, options: Options) -> ProgressGenerator[bool]:
        faults = yield from self._run_trial(session, options)
        return faults is not None and not any(fault.matches(other) or other.cause == "crash" for other in faults)

    def _run_trial(self, session: EngineSession, options: Options) -> ProgressGenerator[list[EngineFault] | None]:
        """Return the faults with `options`, or None if the model cannot be verified with them."""
        self._trial_count += 1
        self._session.close()  # Two loaded models would compete for memory.
        try:
            with closing(session.clone_with_options(options)) as trial_session:
                return (yield from find_faults(trial_session, f"Trial {self._trial_count}"))
        except StridescopeError:
            return None

    def _build_result(self, kind: BlameKind, fault: EngineFault | None, reason: str) -> BlameResult:
        node_id = fault.node_id if fault else None
        return BlameResult(
            kind=kind, node=node_id, stage=None, rule=None, reason=reason, mend=[], trials=self._trial_count
        )
