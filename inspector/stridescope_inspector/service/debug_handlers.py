"""Serves the debugger's requests about a model."""

from typing import Any, assert_never

from stridescope.files import check_not_input, write_arrays
from stridescope.messages import ProgressGenerator, ResultMessage
from stridescope_inspector.service.session_cache import SessionCache
from stridescope_inspector.worker import requests


def handle_debug_request(cache: SessionCache, request: requests.DebugRequest) -> ProgressGenerator[ResultMessage[Any]]:
    debugger = cache.get_debug_session(request.job)
    match request:
        case requests.VerifyRequest():
            return request.create_result((yield from debugger.verify_run(request.expected_path, request.use_oracle)))
        case requests.CheckMemoryRequest():
            return request.create_result((yield from debugger.check_memory()))
        case requests.BlameRequest():
            return request.create_result((yield from debugger.find_fault()))
        case requests.ReduceRequest(job, output_path):
            return request.create_result((yield from debugger.reduce_model(output_path, job.iterate_all_input_paths())))
        case requests.ExtractNodeRequest(job, output_path, node_id, cause):
            return request.create_result(
                debugger.extract_node(node_id, cause, output_path, job.iterate_all_input_paths())
            )
        case requests.StepRequest(state=state):
            return request.create_result((yield from debugger.stepper.step_forward(state)))
        case requests.StepBackRequest(state=state):
            return request.create_result((yield from debugger.stepper.step_back(state)))
        case requests.ResumeRequest(state=state):
            state = yield from debugger.stepper.resume_run(state, request.breakpoints, request.break_on_non_finite)
            return request.create_result(state)
        case requests.RunToNodeRequest(state=state, node_id=node_id):
            return request.create_result((yield from debugger.stepper.run_to_node(state, node_id)))
        case requests.ReadSliceRequest(node_name=node_name, spec=spec):
            reader = debugger.value_reader
            tensor_slice = yield from reader.read_slice(node_name, spec, request.state, request.stage_name)
            return request.create_result(tensor_slice)
        case requests.SaveTensorRequest(node_name=node_name, view=view):
            check_not_input(request.output_path, request.job.iterate_all_input_paths())
            array = yield from debugger.value_reader.read_tensor(node_name, view, request.state, request.stage_name)
            write_arrays(request.output_path, {node_name: array})
            return request.create_result(None)
        case requests.EditableSourceRequest(node_name=node_name):
            return request.create_result(debugger.get_kernel_source(node_name))
        case requests.ResolveNodeRequest(node_name=node_name):
            return request.create_result(debugger.resolve_node_id(node_name))
        case requests.OverrideOptionsRequest(node_name=node_name):
            return request.create_result(debugger.list_override_options(node_name))
        case requests.MetricsRequest():
            return request.create_result((yield from debugger.measure_metrics(request.node_name)))
        case requests.ShapeSequenceRequest(input_specs=input_specs):
            return request.create_result((yield from debugger.run_shape_sequence(input_specs)))
        case _:
            assert_never(request)
