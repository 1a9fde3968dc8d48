"""The raw buffer of a view opens on the view's own elements."""

import pytest

from stridescope import Builder
from stridescope.debug.records import SliceSpec
from stridescope.debug.session import DebugSession
from stridescope.messages import run_to_completion
from stridescope.options import Options
from stridescope.session.session import Session
from support import get_device


@pytest.mark.parametrize(("shape", "axis"), [([1, 4, 1800], 2), ([1, 6, 2, 2], 1)])
def test_default_slice_starts_at_the_first_element(shape, axis):
    builder = Builder()
    first, second, third = builder.split(builder.input("x", shape), axis, 3)
    session = Session.from_source(
        builder.graph(y=builder.elementwise("add", builder.elementwise("add", first, second), third)),
        Options(get_device()),
        {},
    )
    crop_id = [node.id for node in session.prepare_run().plan.graph if node.op.title == "Crop"][1]
    reader = DebugSession(session).value_reader
    raw = run_to_completion(reader.read_slice(crop_id, SliceSpec("raw")))
    assert (raw["index"][axis], raw["own"].all()) == (shape[axis] // 3, True)
    assert raw["values"][0, 0] == run_to_completion(reader.read_tensor(crop_id)).flat[0]
    assert not run_to_completion(reader.read_slice(crop_id, SliceSpec("raw", position=(0,) * len(shape))))["own"].any()
