"""OpenVINO's devices, and the properties that correspond to the user's options."""

from collections.abc import Collection
from functools import cache
from typing import Any, NamedTuple

from stridescope.backends.openvino.errors import translate_errors
from stridescope.backends.openvino.runner import import_openvino
from stridescope.document import DeviceRecord
from stridescope.errors import DeviceError, InputError
from stridescope.options import Options

PRECISION_HINT = "INFERENCE_PRECISION_HINT"


class OptionalPass(NamedTuple):
    purpose: str
    disabling_properties: dict[str, str]
    device_kinds: tuple[str, ...]


OPTIONAL_PASSES = {
    "LowPrecision": OptionalPass(
        "Moves dequantization past the ops that have integer kernels.", {"LP_TRANSFORMS_MODE": "NO"}, ("cpu",)
    ),
    "SnippetsTokenization": OptionalPass(
        "Collects element-wise ops and attention into subgraphs, and generates a kernel for each.",
        {"SNIPPETS_MODE": "DISABLE"},
        ("cpu",),
    ),
    "DynamicQuantization": OptionalPass(
        "Quantizes, at run time, the activations of matrix products whose weights are compressed.",
        {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"},
        ("cpu", "gpu"),
    ),
    "KVCacheQuantization": OptionalPass(
        "Stores the key-value cache of a stateful model in 8 bits.", {"KV_CACHE_PRECISION": "f32"}, ("cpu",)
    ),
}
"""What a property can disable, in the order of execution. The last two are features of kernels, not graph passes."""


@cache
def get_core() -> Any:
    return import_openvino().Core()


def describe_device(device_id: str) -> DeviceRecord:
    is_supported = device_id.startswith(("CPU", "GPU"))
    with translate_errors(f"query the device {device_id}", DeviceError):
        name = get_core().get_property(device_id, "FULL_DEVICE_NAME").strip()
    return DeviceRecord(
        id=device_id,
        name=name,
        kind="cpu" if device_id == "CPU" else "gpu",
        driver=f"OpenVINO {device_id.partition('.')[0]} plugin",
        problem=None if is_supported else "its plugin exposes no runtime graph",
    )


def list_devices() -> list[DeviceRecord]:
    """Implements `Engine.list_devices`."""
    device_ids = sorted(get_core().available_devices, key=lambda device_id: device_id != "CPU")
    return list(map(describe_device, device_ids))


def select_device(options: Options) -> DeviceRecord:
    """Return the device whose id or kind equals `options.device`, or else the first whose name contains it."""
    query = options.device if isinstance(options.device, str | None) else options.device.id
    if query is None or query.upper() == "CPU":
        # Enumerating the devices would load every OpenCL driver.
        return describe_device("CPU")
    devices = list_devices()
    matches = [device for device in devices if query.lower() in (device["id"].lower(), device["kind"])]
    matches += [device for device in devices if query.lower() in device["name"].lower()]
    if not matches:
        device_ids = ", ".join(device["id"] for device in devices)
        raise DeviceError(f"OpenVINO has no device that matches {query!r}; choose from {device_ids}")
    if problem := matches[0]["problem"]:
        raise DeviceError(f"the OpenVINO device {matches[0]['id']} cannot be inspected: {problem}")
    return matches[0]


def list_pass_names(device: DeviceRecord) -> list[str]:
    return [name for name, optional_pass in OPTIONAL_PASSES.items() if device["kind"] in optional_pass.device_kinds]


def build_disabling_properties(pass_names: Collection[str]) -> dict[str, str]:
    return {key: value for name in pass_names for key, value in OPTIONAL_PASSES[name].disabling_properties.items()}


def build_properties(options: Options, device: DeviceRecord) -> dict[str, str]:
    """Return the properties for `compile_model`.

    Raises:
        InputError: A pass in `options.disabled_passes` cannot be disabled, or the device has no thread count.
    """
    pass_names = list_pass_names(device)
    for name in options.disabled_passes:
        if name not in pass_names:
            raise InputError(f"OpenVINO cannot disable {name!r} on {device['id']}; choose from {', '.join(pass_names)}")
    properties = {PRECISION_HINT: options.precision, **build_disabling_properties(options.disabled_passes)}
    if options.thread_count is not None:
        if device["kind"] != "cpu":
            raise InputError(f"the OpenVINO device {device['id']} does not support a thread count")
        properties["INFERENCE_NUM_THREADS"] = str(options.thread_count)
    return properties


def list_precision_notices(options: Options, device: DeviceRecord) -> list[str]:
    default_precision = get_core().get_property(device["id"], PRECISION_HINT).get_type_name()
    if default_precision in (options.precision, "dynamic"):
        return []
    return [
        f"this run is in {options.precision}, but OpenVINO's default on {device['id']} is {default_precision}:"
        f" choose that precision to see what a script without {PRECISION_HINT} runs"
    ]
