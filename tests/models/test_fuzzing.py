"""A corrupt file either runs, or is rejected in one line. STRIDESCOPE_FUZZ_ROUNDS sets the number of files."""

import os
import random
from xml.etree import ElementTree

import onnx
import pytest

from models.networks import build_dense_network, build_running_sum_network
from models.test_control_flow import DATA_DEPENDENT_MODEL, NESTED_MODEL
from models.test_ops import KERNEL_CASES, LOWERING_CASES
from stridescope.errors import StridescopeError
from stridescope.importers.onnx.ops import CONVERTERS
from stridescope.importers.openvino.ops import CONVERTERS as OPENVINO_CONVERTERS
from stridescope.ops.host import Begin
from stridescope.options import InputSpec, Options
from stridescope.runtime.input_generator import choose_dims, generate_inputs
from stridescope.session.session import Session
from stridescope.session.streaming import stream_inspection

ROUND_COUNT = int(os.environ.get("STRIDESCOPE_FUZZ_ROUNDS", 500))
MODELS = [NESTED_MODEL, DATA_DEPENDENT_MODEL] * 4 + [model for model, _ in (KERNEL_CASES | LOWERING_CASES).values()]
BOUNDARY_VALUES = (0, 1, -1, 2, 3, -2, 7, 9, 64, 2**31, -(2**31), 2**62, -(2**63))
_MAX_STEP_COUNT = 20_000
_MAX_ARENA_BYTES = 10**7


def corrupt_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        offset = rng.randrange(min(len(data), rng.choice([300, len(data)])))
        data[offset : offset + rng.choice([0, 1, 1, 1, 4])] = rng.randbytes(rng.choice([0, 1, 1, 1]))
    return bytes(data)


def _iterate_messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _iterate_messages(child)


def corrupt_model(model, rng):
    """The result is valid protobuf, so that the corruption reaches the converters."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for _ in range(rng.randint(1, 2)):
        message = rng.choice([message for message in _iterate_messages(model) if message.ListFields()])
        field, value = rng.choice(message.ListFields())
        if isinstance(value, str):
            setattr(message, field.name, rng.choice(list(CONVERTERS) if field.name == "op_type" else ["", "x0", "y0"]))
        elif isinstance(value, int) and not field.enum_type:
            setattr(
                message, field.name, rng.choice(BOUNDARY_VALUES if field.cpp_type == field.CPPTYPE_INT64 else range(28))
            )
        elif hasattr(value, "pop") and isinstance(value[0], int) and rng.random() < 0.7:
            value[rng.randrange(len(value))] = rng.choice(BOUNDARY_VALUES if field.name != "int32_data" else range(9))
        elif hasattr(value, "pop"):
            value.pop(rng.randrange(len(value)))
        elif isinstance(value, bytes):
            setattr(message, field.name, bytes(rng.choice([byte, byte, 0, 255]) for byte in value))
        else:
            message.ClearField(field.name)
    return model.SerializeToString()


def corrupt_network(net, rng):
    for _ in range(rng.randint(1, 2)):
        element = rng.choice([candidate for candidate in net.root.iter() if candidate.attrib or len(candidate)])
        if not element.attrib or (len(element) and rng.random() < 0.1):
            element.remove(rng.choice(list(element)))
        elif (key := rng.choice(list(element.attrib))) == "type":
            element.set(key, rng.choice(list(OPENVINO_CONVERTERS)))
        else:
            element.set(
                key, str(rng.choice([*BOUNDARY_VALUES, "", "?", "...", "2,2", "9..1", "nan", "u8", "boolean", "٣"]))
            )
    return ElementTree.tostring(net.root)


def try_running(path):
    """Return whether the model ran. Corruption can give a valid but endless or huge model, so the run is bounded."""
    try:
        session = Session.from_source(path, Options("reference"), InputSpec())
        for _ in stream_inspection(session, run=False):
            pass
        plan = session.compiler.get_plan({})
        sizes = choose_dims(plan.graph, {})
        run = plan.create_cursor(generate_inputs(plan.graph, sizes, {}))
        for _ in range(_MAX_STEP_COUNT // (40 if plan.graph.find_nodes(Begin) else 1)):
            if run.next_node is None or run.binding.arena.total_bytes > _MAX_ARENA_BYTES:
                break
            run.step()
    except StridescopeError as error:
        assert "\n" not in str(error)
        return False
    return True


@pytest.mark.parametrize("kind", ["bytes", "fields", "ir bytes", "ir fields"])
def test_corrupt_file_runs_or_is_rejected_in_one_line(kind, tmp_path):
    results = []
    for seed in range(ROUND_COUNT):
        rng = random.Random(seed)
        if kind.startswith("ir"):
            net = rng.choice([build_dense_network, build_running_sum_network])()
            path = net.save(tmp_path / "net.xml")
            path.write_bytes(corrupt_bytes(path.read_bytes(), rng) if "bytes" in kind else corrupt_network(net, rng))
        else:
            model, path = rng.choice(MODELS), tmp_path / "model.onnx"
            path.write_bytes(
                corrupt_bytes(model.SerializeToString(), rng) if "bytes" in kind else corrupt_model(model, rng)
            )
        try:
            results.append(try_running(path))
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise
    assert any(results) and not all(results)
