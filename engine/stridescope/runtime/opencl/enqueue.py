"""Enqueueing a list of kernels whose arguments are already set, without profiling.

pyopencl always requests an event for a launch, which slows a GPU's driver. On a GPU, clEnqueueNDRangeKernel is
therefore called through ctypes. test_driver_workarounds.py checks the dispatch index and the signature.
"""

import ctypes
from collections.abc import Callable, Iterable

import pyopencl as cl

from stridescope.errors import DeviceError

type Grid = tuple[int, ...]
type EnqueueFunction = Callable[[], list[cl.Event]]

_DISPATCH_INDEX = 59
"""The index of clEnqueueNDRangeKernel in the cl_khr_icd dispatch table, to which every object's first word points."""
_NO_EVENTS = ctypes.c_uint32.from_param(0)


def create_enqueue_function(
    queue: cl.CommandQueue, launches: Iterable[tuple[cl.Kernel, Grid, Grid]]
) -> EnqueueFunction:
    """Return a function that enqueues each (kernel, global size, local size). On a GPU it returns no events."""
    launch_list = list(launches)
    if queue.device.type & cl.device_type.GPU and "cl_khr_icd" in queue.device.platform.extensions:
        return create_eventless_enqueue(queue, launch_list)
    return lambda: [cl.enqueue_nd_range_kernel(queue, *launch) for launch in launch_list]


def create_eventless_enqueue(queue: cl.CommandQueue, launches: list[tuple[cl.Kernel, Grid, Grid]]) -> EnqueueFunction:
    dispatch_table = ctypes.POINTER(ctypes.c_void_p).from_address(queue.int_ptr)
    # `argtypes` would convert the arguments again at every launch, so each one is given its exact C type once instead.
    enqueue = ctypes.CFUNCTYPE(ctypes.c_int32)(dispatch_table[_DISPATCH_INDEX])
    calls = [_convert_arguments(queue, *launch) for launch in launches]

    def enqueue_all() -> list[cl.Event]:
        for arguments in calls:
            if status := enqueue(*arguments):
                # This closure's references also keep the queue and the kernels alive while their addresses are in use.
                name = launches[calls.index(arguments)][0].function_name
                cause = next((key for key, code in vars(cl.status_code).items() if code == status), status)
                raise DeviceError(f"{queue.device.name} cannot launch {name}: {cause}")
        return []

    return enqueue_all


def _convert_arguments(
    queue: cl.CommandQueue, kernel: cl.Kernel, global_size: Grid, local_size: Grid
) -> tuple[object, ...]:
    size_array = ctypes.c_size_t * len(global_size)
    return (
        ctypes.c_void_p.from_param(queue.int_ptr),  # cl_command_queue command_queue
        ctypes.c_void_p.from_param(kernel.int_ptr),  # cl_kernel kernel
        ctypes.c_uint32.from_param(len(global_size)),  # cl_uint work_dim
        None,  # const size_t* global_work_offset
        size_array(*global_size),  # const size_t* global_work_size
        size_array(*local_size),  # const size_t* local_work_size
        _NO_EVENTS,  # cl_uint num_events_in_wait_list
        None,  # const cl_event* event_wait_list
        None,  # cl_event* event
    )
