"""The worker keeps one compiled model."""

import gc
import weakref
from dataclasses import replace

from inspector.window_driver import CNN
from stridescope.messages import KnownStageMessage, run_to_completion
from stridescope.options import Options
from stridescope_inspector.service.model_service import ModelService
from stridescope_inspector.service.session_cache import SessionCache
from stridescope_inspector.worker.job import Job
from stridescope_inspector.worker.requests import InspectRequest
from support import get_device


def test_other_options_release_the_device_memory_of_the_previous_plan():
    cache, job = SessionCache(), Job(str(CNN), Options(get_device()))
    gc.disable()
    try:
        run_to_completion(cache.stream_inspection(job))
        run_to_completion(cache.get_debug_session(job).measure_metrics(None))
        memory = weakref.ref(cache.get_session(job).prepare_run().plan.executor.memory)
        cache.load_inputs(replace(job, options=replace(job.options, policy="openvino")))
        assert memory() is None
    finally:
        gc.enable()


def test_only_the_stages_that_the_client_lacks_are_sent():
    def list_known_indices(*arguments):
        messages = service.handle_request(InspectRequest(*arguments))
        return [message.index for message in messages if isinstance(message, KnownStageMessage)]

    service, job = ModelService(), Job(str(CNN), Options(get_device()), run=False)
    changed_job = replace(job, options=job.options.disable_passes(["fold-constants"]))
    assert list_known_indices(job) == []
    assert list_known_indices(changed_job, job.run_key, 3) == [0, 1, 2]
    assert list_known_indices(job, changed_job.run_key, 99) == [0, 1, 2, 3, 4]
    assert list_known_indices(changed_job, "another key", 99) == []
