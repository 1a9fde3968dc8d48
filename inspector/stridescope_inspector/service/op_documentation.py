"""An op's documentation as rich text, from its schema at the model's opset."""

import inspect
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.util import find_spec
from typing import Any

from markdown_it import MarkdownIt

from stridescope.backends.onnxruntime.runner import import_onnxruntime
from stridescope.importers.converter import format_value
from stridescope.importers.onnx.header import DEFAULT_DOMAIN
from stridescope.importers.onnx.ops.schemas import find_schema, get_attribute_defaults
from stridescope.importers.openvino.ops.specification import ATTRIBUTES, is_attribute_defined
from stridescope_inspector.models.markup import render_paragraph, render_section, render_text

_NEWEST_VERSION = 1 << 16

_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("table").disable("image")
# The pages open no URL, so a link keeps only its text.
for _rule in ("link_open", "link_close"):
    _MARKDOWN.add_render_rule(_rule, lambda *_: "")


def render_op_documentation(op_title: str, opsets: Mapping[str, int]) -> str:
    """`op_title` has the prefix of its domain. A domain that `opsets` lacks is documented at its newest version."""
    if "openvino" in opsets:
        return _render_ir_attributes(op_title, opsets["openvino"])
    if "tflite" in opsets:
        return _render_hint("TFLite's schema does not describe its ops. The manual of the MLIR dialect tfl does.")
    domain, _, name = op_title.rpartition(".")
    opset = opsets.get(domain or DEFAULT_DOMAIN, _NEWEST_VERSION)
    if schema := find_schema(name, domain, opset):
        return _render_schema(schema, "ONNX", get_attribute_defaults(name, domain, opset))
    if not find_spec("onnxruntime"):
        return _render_hint("ONNX has no schema for this op. Install onnxruntime for those of its contrib ops.")
    schemas = [schema for schema in _load_runtime_schemas().get((domain, name), ()) if schema.since_version <= opset]
    if schemas:
        return _render_schema(max(schemas, key=lambda schema: schema.since_version), "ONNX Runtime", {})
    return _render_hint("Neither ONNX nor ONNX Runtime has a schema for this op at the model's opset.")


@cache
def _load_runtime_schemas() -> dict[tuple[str, str], list[Any]]:
    schemas: dict[tuple[str, str], list[Any]] = {}
    for schema in import_onnxruntime().capi.onnxruntime_pybind11_state.get_all_operator_schema():
        schemas.setdefault((schema.domain, schema.name), []).append(schema)
    return schemas


def _render_schema(schema: Any, source: str, defaults: Mapping[str, Any]) -> str:
    version = f"{schema.domain or DEFAULT_DOMAIN} version {schema.since_version}, from {source}"
    attributes = (
        _render_entry(name, _describe_attribute(attribute, defaults.get(name)), attribute.description)
        for name, attribute in sorted(schema.attributes.items())
    )
    constraints = (
        _render_entry(constraint.type_param_str, _format_types(constraint.allowed_type_strs), constraint.description)
        for constraint in schema.type_constraints
    )
    return "".join([
        _render_hint(f"{version} (deprecated)" if schema.deprecated else version),
        _render_markdown(schema.doc or ""),
        render_section("Inputs", *map(_render_parameter, schema.inputs)),
        render_section("Attributes", *attributes),
        render_section("Outputs", *map(_render_parameter, schema.outputs)),
        render_section("Types", *constraints),
    ])  # fmt: skip


def _describe_attribute(attribute: Any, default: Any) -> str:
    usage = "required" if attribute.required else "optional" if default is None else f"default {format_value(default)}"
    return f"{attribute.type.name.lower()}, {usage}"


def _render_parameter(parameter: Any) -> str:
    # The two packages spell this property differently.
    type_name = getattr(parameter, "type_str", None) or parameter.typeStr
    option = parameter.option.name.lower()
    details = type_name if option == "single" else f"{type_name}, {option}"
    return _render_entry(parameter.name, details, parameter.description)


def _format_types(type_names: Iterable[str]) -> str:
    return ", ".join(name[len("tensor(") : -1] if name.startswith("tensor(") else name for name in type_names)


def _render_entry(name: str, details: str, description: str) -> str:
    heading = f"<b>{render_text(name, 'code')}</b> {render_text(details, 'muted')}"
    return render_paragraph(heading, f"<br>{_MARKDOWN.renderInline(description)}" if description else "")


def _render_markdown(text: str) -> str:
    return str(_MARKDOWN.render(inspect.cleandoc(text))).replace("<pre>", '<pre style="white-space: pre-wrap">')


def _render_ir_attributes(op_type: str, opset: int) -> str:
    names = [name for name in sorted(ATTRIBUTES.get(op_type, ())) if is_attribute_defined(op_type, opset, name)]
    hint = "OpenVINO ships no op schemas. Its online manual describes each op under Operation Specifications."
    return _render_hint(hint) + render_section(
        "Attributes", render_paragraph(render_text(", ".join(names), "code")) if names else ""
    )


def _render_hint(text: str) -> str:
    return render_paragraph(render_text(text, "muted"))
