"""How often the matcher finds exactly one Add changed to Sub and one inserted Relu, at random nodes, names shuffled.

python tests/benchmarks/reports_matching.py MODEL...
"""

import sys
from random import Random

from stridescope.messages import StageMessage
from stridescope.options import InputSpec, Options
from stridescope.reports.comparison.pairing import pair_models
from stridescope.reports.layout import is_constant, replay_stages
from stridescope.session.session import Session
from stridescope.session.streaming import stream_inspection

TRIAL_COUNT = 100


def edit_graph(nodes, add, before, random):
    names = [node["name"] for node in nodes.values()]
    random.shuffle(names)
    edited_nodes = {}
    for (key, node), name in zip(nodes.items(), names, strict=True):
        inputs = ["inserted" if source == before else source for source in node["inputs"]]
        edited_nodes[key] = node | {"name": name, "inputs": inputs} | ({"op": "Sub"} if key == add else {})
        if key == before:
            relu = {"id": "inserted", "op": "Relu", "category": "elementwise", "attributes": {}, "ports": []}
            edited_nodes["inserted"] = node | relu | {"name": "", "inputs": [key]}
    return edited_nodes


for path in sys.argv[1:]:
    imported = next(
        message.stage
        for message in stream_inspection(Session.from_source(path, Options(), InputSpec()))
        if isinstance(message, StageMessage)
    )
    nodes, random, exact_count = replay_stages([imported]), Random(0), 0
    adds = [key for key, node in nodes.items() if node["op"] == "Add"]
    producer_ids = [key for key, node in nodes.items() if len(node["outputs"]) == 1 and not is_constant(node)]
    for _ in range(TRIAL_COUNT):
        add, before = random.choice(adds), random.choice(producer_ids)
        entries = pair_models(nodes, edit_graph(nodes, add, before, random)).entries
        # Next to an existing Relu, either of the two may be reported as the inserted one.
        changes = sorted(
            (entry["change"], entry["b"] if entry["a"] else entry["op"]) for entry in entries if entry["b"]
        )
        if len(entries) == 2 and changes == [("added", "Relu"), ("changed", add)]:
            exact_count += 1
        else:
            print(f"  {add} changed, Relu after {before}: {len(entries)} differences")
    print(f"{path}: exact in {exact_count} of {TRIAL_COUNT}")
