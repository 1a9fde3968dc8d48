"""Collects the names that users' programs and stored files depend on. Run it to add new ones to the snapshot.

python tests/release/released_names.py
"""

import contextlib
import dataclasses
import inspect
import io
import json
import pkgutil
import re
from pathlib import Path

import msgspec

import stridescope
import stridescope_inspector
from stridescope import overrides
from stridescope.codegen.registry import KERNELS
from stridescope.debug.debugger import Debugger
from stridescope.decoder import Decoder
from stridescope.document import Document
from stridescope.ir.formula import FUNCTIONS
from stridescope.options import POLICIES, PRECISIONS
from stridescope.passes.pipeline import PASSES
from stridescope.reports.recording import Recording
from stridescope.rules.registry import RULES
from stridescope_inspector.cli.main import main
from stridescope_inspector.cli.parser import COMMANDS
from stridescope_resources import EXAMPLES

SNAPSHOT_PATH = Path(__file__).with_name("released_names.json")
SOURCE_ROOTS = [Path(package.__file__).parent for package in (stridescope, stridescope_inspector)]
DOCUMENTED_OBJECTS = [
    "stridescope:compile",
    "stridescope:analyze_accuracy",
    "stridescope:Override",
    "stridescope:Builder",
    *(f"stridescope:{name}" for name in ("ModelFile", "ImageInput", "TextInput")),
    "stridescope:StridescopeError",
    *(f"stridescope.errors:{name}" for name in ("ModelError", "InputError", "DeviceError")),
    *(f"stridescope.reports:{name}" for name in ("load", "diff", "to_networkx")),
    *(f"stridescope.onnx_backend:{name}" for name in ("prepare", "run_model", "run_node", "supports_device")),
    "stridescope_inspector:show",
]
PRIMITIVES = {
    "elementwise": "Elementwise",
    "lines": "Accumulate Ranking Scatter Recurrent",
    "lookup": "Gather GatherElements GatherND Range",
    "movement": "Crop Concat Reshape Permute Broadcast Reorder",
    "products": "MatMul Attention",
    "rows": "Softmax LogSoftmax Normalize Reduce",
    "windows": "Conv Pool Pad Resize",
}


def format_signature(function):
    parameters = inspect.signature(function).parameters.values() if not is_exception_class(function) else ()
    return ", ".join(parameter.name + "=" * (parameter.default is not parameter.empty) for parameter in parameters)


def is_exception_class(value):
    return inspect.isclass(value) and issubclass(value, Exception)


def collect_api():
    paths = DOCUMENTED_OBJECTS + [
        f"stridescope.ops.{module}:{name}" for module, names in PRIMITIVES.items() for name in names.split()
    ]
    for path in paths:
        yield f"{path}({format_signature(pkgutil.resolve_name(path))})"
    model = stridescope.compile(EXAMPLES[0].path, device="reference")
    instances = {
        "Model": model,
        "Builder": stridescope.Builder(),
        "Debugger": Debugger,
        "Decoder": Decoder,
        "ModelFile": stridescope.ModelFile(EXAMPLES[0].path),
    }
    for owner, instance in instances.items():
        for name, member in inspect.getmembers(instance, inspect.isroutine):
            if not name.startswith("_"):
                yield f"{owner}.{name}({format_signature(member).removeprefix('self').removeprefix(', ')})"
    yield f"Recording.report({format_signature(Recording.report)})"
    yield from (f"Placement.{name}" for name in stridescope.builder.Placement.__annotations__)
    yield from (f"EXAMPLES[{index}].path: {example.path.name}" for index, example in enumerate(EXAMPLES))


def collect_flags():
    for command in ("", *COMMANDS):
        with contextlib.redirect_stdout(io.StringIO()) as help_text, contextlib.suppress(SystemExit):
            main([*command.split(), "--help"])
        for flag in re.findall(r"(?:^  |, )(--?[a-z][\w-]*)", help_text.getvalue(), re.MULTILINE):
            yield f"{command or 'window'} {flag}"


def collect_example_names():
    """Yield the node ids of each example after lowering, with their ops and the names of their attributes."""
    for example in EXAMPLES:
        recording = stridescope.compile(example.path, device="reference").record(run=False)
        for after in ("import", "lower", None):
            for node in recording.report(after)["nodes"]:
                yield f"{example.path.stem} {node['id']} {node['op']}({', '.join(node['attributes'])})"


def collect_stored_keys(record_type, path="", visited=()):
    """Yield the path of each key of a stored record, and each value that a key is limited to."""
    if isinstance(record_type, msgspec.inspect.LiteralType):
        yield from (f"{path} = {value}" for value in record_type.values)
    for field in getattr(record_type, "fields", ()) if id(record_type) not in visited else ():
        yield f"{path}.{field.encode_name}"
        yield from collect_stored_keys(field.type, f"{path}.{field.encode_name}", (*visited, id(record_type)))
    children = [getattr(record_type, name, None) for name in ("item_type", "value_type")]
    for child in (*filter(None, children), *getattr(record_type, "types", ())):
        yield from collect_stored_keys(child, path, visited)


def collect_environment_variables():
    for root in SOURCE_ROOTS:
        for path in root.rglob("*.py"):
            yield from re.findall(r"STRIDESCOPE_[A-Z_]+", path.read_text("utf-8"))


def collect_released_names():
    names = {
        "api": collect_api(),
        "flags": collect_flags(),
        "environment": collect_environment_variables(),
        "options": (*POLICIES, *PRECISIONS),
        "overrides": (*overrides.OVERRIDE_KINDS, *(field.name for field in dataclasses.fields(stridescope.Override))),
        "passes": (graph_pass.name for graph_pass in PASSES),
        "rules": (rule.id for rule in RULES),
        "kernels": (kernel.name for kernel in KERNELS),
        "functions": FUNCTIONS,
        "nodes": collect_example_names(),
        "capture": collect_stored_keys(msgspec.inspect.type_info(Document)),
    }
    return {kind: sorted(set(values)) for kind, values in names.items()}


if __name__ == "__main__":
    SNAPSHOT_PATH.write_text(json.dumps(collect_released_names(), indent=1) + "\n", "utf-8")
