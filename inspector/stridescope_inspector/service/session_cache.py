"""The compiled model that a worker keeps between requests."""

import gc
import weakref
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from stridescope.compiler import Compiler
from stridescope.engines import dispatch
from stridescope.engines.dispatch import AnySession
from stridescope.files import check_not_input
from stridescope.messages import ProgressGenerator, RunMessage
from stridescope.options import OWN_ENGINE, Options, create_own_engine_error
from stridescope.session.policies import PolicyComparator
from stridescope.session.session import Session
from stridescope.session.stage_records import StageRecorder
from stridescope_inspector.service.first_view import ImportedModel
from stridescope_inspector.worker.job import Job

if TYPE_CHECKING:
    from stridescope.debug.operations import DebugOperations


def create_session(job: Job) -> AnySession:
    job.check_file_unchanged()
    if job.output_path:
        check_not_input(job.output_path, job.iterate_all_input_paths())
    return dispatch.create_session(job.source, job.options, job.input_spec)


class SessionCache:
    """Holds at most one compiled model, because its weights may fill the device."""

    def __init__(self, imported_model: ImportedModel | None = None) -> None:
        """The first session continues from `imported_model`, if it is for the same job."""
        self._imported_model = imported_model
        self._sessions: dict[tuple[int, Options], AnySession] = {}
        self._debug_session: DebugOperations | None = None
        self._inspected_job: Job | None = None
        self._stage_recorder: StageRecorder | None = None
        self.policy_comparator = PolicyComparator()

    def stream_inspection(self, job: Job) -> ProgressGenerator[None]:
        """Yield the job's document, and cache its session as soon as it has compiled."""
        # Adding the passes to a document keeps its session, and so its times.
        is_extension = job.loads_passes and replace(job, loads_passes=False) == self._inspected_job
        session = self.get_session(job) if is_extension else self._replace_session(job)
        self._inspected_job, self._stage_recorder = job, StageRecorder(self._stage_recorder)
        for message in dispatch.stream_inspection(session, job.run, job.loads_passes, self._stage_recorder):
            if isinstance(message, RunMessage):
                self._sessions[job.revision, job.options] = session
            yield message

    def get_session(self, job: Job) -> AnySession:
        """Return a session of the job's model, with the last valid inputs. Compile the model if it is not cached."""
        return self._sessions.get((job.revision, job.options)) or self.load_inputs(job)

    def load_inputs(self, job: Job) -> AnySession:
        """Return a session with the job's inputs, which are read again. The model is compiled only if not cached."""
        session = self._replace_session(job)
        dispatch.validate_inputs(session)
        self._sessions[job.revision, job.options] = session
        return session

    def get_own_session(self, job: Job) -> Session:
        """Like `get_session`, for an operation that only Stridescope's own engine supports."""
        if job.options.engine != OWN_ENGINE:
            raise create_own_engine_error("this operation", job.options)
        return cast(Session, self.get_session(job))

    def get_debug_session(self, job: Job) -> "DebugOperations":
        session = self._sessions.get((job.revision, job.options))
        if not (self._debug_session and session and dispatch.get_input_source(session) == job.input_spec):
            self._debug_session = dispatch.create_debug_session(self.load_inputs(job))
        return self._debug_session

    def _derive_session(self, job: Job) -> Session | None:
        """Return a session that reuses the imported graph, if the cached one differs only in its passes' options."""
        for (revision, options), cached in self._sessions.items():
            is_same_target = (job.options.engine, job.options.device) == (OWN_ENGINE, options.device)
            if (
                isinstance(cached, Session)
                and is_same_target
                and (revision, cached.source) == (job.revision, job.source)
            ):
                job.check_file_unchanged()
                return cached.clone_with_options(job.options).clone_with_inputs(job.input_spec)
        return None

    def _create_session(self, job: Job) -> tuple[AnySession, StageRecorder | None]:
        """Return a session without plans, and the recorder that has its import stage, if there is one."""
        imported, self._imported_model = self._imported_model, None
        if imported is None or imported.job is not job:
            return create_session(job), None
        compiler = Compiler(job.source, job.options, imported_graph=imported.stage.graph, allows_missing_outputs=True)
        compiler.import_stage = imported.stage
        return Session(compiler, job.input_spec), imported.recorder

    def _replace_session(self, job: Job) -> AnySession:
        """Create a session for `job`, and evict any other model. The caller caches it once its inputs are valid."""
        # Any other run of the plan overwrites the memory of the debugger's halted run.
        self._debug_session = None
        if cached := self._sessions.get((job.revision, job.options)):
            return cached.clone_with_inputs(job.input_spec)
        session: AnySession | None = self._derive_session(job)
        if session is None:
            session, self._stage_recorder = self._create_session(job)
        owners = [weakref.ref(owner) for cached in self._sessions.values() for owner in _list_memory_owners(cached)]
        self._sessions.clear()
        self.policy_comparator = PolicyComparator()
        # The garbage collector counts objects, not device bytes, so it would run far too late.
        if any(owner() for owner in owners):
            gc.collect()
        return session


def _list_memory_owners(session: AnySession) -> list[object]:
    return [*session.compiler.plans.values()] if isinstance(session, Session) else [session]
