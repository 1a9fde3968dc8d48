"""The columns and the sentences that show an accuracy analysis."""

from collections.abc import Callable
from typing import Any

from stridescope.accuracy_records import (
    MAX_SQNR_DB,
    AccuracyFinding,
    AccuracyReport,
    ComparedModel,
    FixRecord,
    LayerSensitivity,
    ModelCost,
    OutputError,
    RuntimeNode,
    RuntimePrecision,
    TensorError,
)
from stridescope.options import ENGINE_FEATURES
from stridescope.reports import formatting
from stridescope.reports.columns import Column


def format_db(sqnr_db: float) -> str:
    if abs(sqnr_db) >= MAX_SQNR_DB:
        return "identical" if sqnr_db > 0 else "invalid"
    return f"{sqnr_db:.1f} dB"


def format_gain(gain_db: float) -> str:
    return f"{gain_db:+.2f} dB"


def format_share(share: float) -> str:
    return "0%" if not share else "<0.01%" if share < 1e-4 else f"{100 * share:.3g}%"


def _create_column(title: str, get_value: Callable[[Any], Any], format_value: Callable[[Any], str]) -> Column[Any]:
    """Return a numeric column. A row whose value is None has an empty cell, and is sorted last."""
    return Column(
        title,
        lambda row: "" if (value := get_value(row)) is None else format_value(value),
        lambda row: (get_value(row) is None, get_value(row) or 0),
        is_numeric=True,
    )


def _get_field(record_key: str, key: str) -> Callable[[Any], Any]:
    return lambda tensor: tensor[record_key] and tensor[record_key][key]


def _format_storage(tensor: TensorError) -> str:
    if quantizer := tensor["quantizer"]:
        return f"{quantizer['dtype']} {'dynamic' if quantizer['is_dynamic'] else 'per ' + quantizer['granularity']}"
    return "f16" if tensor["f16"] else ""


_NAME_COLUMN: Column[Any] = Column("name", lambda row: row["name"])
_NODE_COLUMN: Column[Any] = Column("node", lambda row: row["node"])
_OP_COLUMN: Column[Any] = Column("op", lambda row: row["op"])
_SQNR_COLUMN = _create_column("SQNR", lambda row: row["sqnr_db"], format_db)
_METRIC_COLUMNS = (
    _create_column("cosine", lambda row: row["cosine"], "{:.6f}".format),
    _create_column("max error", lambda row: row["max_abs_error"], "{:.3g}".format),
)
_STORAGE_COLUMNS = (
    Column("stored as", _format_storage),
    _create_column("scale", _get_field("quantizer", "scale"), "{:.3g}".format),
    _create_column("zero point", _get_field("quantizer", "zero_point"), "{:.4g}".format),
    _create_column("clipped", _get_field("quantizer", "clipped_share"), format_share),
    _create_column("levels", _get_field("quantizer", "levels_used"), str),
    _create_column("headroom", _get_field("f16", "headroom"), "{:.3g}×".format),
    _create_column("flushed", _get_field("f16", "flushed_share"), format_share),
)
OUTPUT_COLUMNS: tuple[Column[OutputError], ...] = (_NAME_COLUMN, _SQNR_COLUMN, *_METRIC_COLUMNS)
TENSOR_COLUMNS: tuple[Column[TensorError], ...] = (
    _NAME_COLUMN,
    _OP_COLUMN,
    _SQNR_COLUMN,
    _create_column("local", _get_field("local", "sqnr_db"), format_db),
    *_METRIC_COLUMNS,
    *_STORAGE_COLUMNS,
)
WEIGHT_COLUMNS: tuple[Column[TensorError], ...] = (
    _NAME_COLUMN, _NODE_COLUMN, _SQNR_COLUMN, *_METRIC_COLUMNS, *_STORAGE_COLUMNS,
)  # fmt: skip
FINDING_COLUMNS: tuple[Column[AccuracyFinding], ...] = (
    Column("name", lambda row: row["tensor"]),
    Column("kind", lambda row: row["kind"].replace("-", " ")),
    _SQNR_COLUMN,
    Column("cause", lambda row: row["cause"]),
)
SENSITIVITY_COLUMNS: tuple[Column[LayerSensitivity], ...] = (
    _NODE_COLUMN,
    _OP_COLUMN,
    _create_column("gain in float", lambda row: row["sqnr_gain_db"], format_gain),
)
RUNTIME_COLUMNS: tuple[Column[RuntimeNode], ...] = (
    _NAME_COLUMN,
    _OP_COLUMN,
    _create_column("time", lambda row: row["time_us"], formatting.format_microseconds),
    Column("reason", lambda row: row["reason"]),
)


def select_columns[Row](columns: tuple[Column[Row], ...], rows: list[Row]) -> list[Column[Row]]:
    """Return the columns that are not empty in every row."""
    return [column for column in columns if any(map(column.format_cell, rows))]


def _describe_model(model: ComparedModel, other: ComparedModel) -> str:
    title = ENGINE_FEATURES[model["engine"]].title if model["engine"] in ENGINE_FEATURES else model["engine"]
    precision = f" in {model['precision']}" if {model["precision"], other["precision"]} != {"f32"} else ""
    return f"{model['name']}{precision} on {title} ({model['device']})"


def format_heading(report: AccuracyReport) -> list[str]:
    reference, candidate = report["reference"], report["candidate"]
    samples = formatting.format_count(report["sample_count"], "sample")
    return [
        f"reference: {_describe_model(reference, candidate)}",
        f"candidate: {_describe_model(candidate, reference)}",
        f"inputs: {samples}{', random' if report['has_random_inputs'] else ''}",
    ]


def format_subjects(report: AccuracyReport) -> str:
    """Return a short sentence that names the models by what differs between them."""
    models = report["candidate"], report["reference"]
    keys = [key for key in ("name", "precision", "engine") if models[0].get(key) != models[1].get(key)] or ["device"]
    candidate, reference = (", ".join(str(model.get(key)) for key in keys) for model in models)
    return f"It compares {candidate} with {reference}, on {formatting.format_count(report['sample_count'], 'sample')}."


def format_verdict(report: AccuracyReport) -> str:
    """Return a sentence on the output, and on the minimum SQNR if there is one."""
    text = f"The output's SQNR is {format_db(report['output_sqnr_db'])}"
    if abs(report["output_sqnr_db"]) >= MAX_SQNR_DB:
        is_identical = report["output_sqnr_db"] > 0
        text = f"The output {'is identical' if is_identical else 'has NaN, infinity or another shape'}"
    if (minimum := report["min_sqnr_db"]) is None:
        return f"{text}."
    return f"{text}, which {'reaches' if report['output_sqnr_db'] >= minimum else 'is below'} {minimum:g} dB."


def format_fix(fix: FixRecord, min_sqnr_db: float | None) -> list[str]:
    """Return the lines that describe a mixed-precision model, or say why there is none."""
    if min_sqnr_db is not None and fix["reachable_sqnr_db"] < min_sqnr_db:
        engine = f" on {fix['confirmed_on']}" if fix["confirmed_on"] else ""
        return [
            f"{min_sqnr_db:g} dB is not reachable, so no model was written: with all {fix['layer_count']} layers in"
            f" float, the output reaches {fix['reachable_sqnr_db']:.1f} dB{engine}."
        ]
    layers = f"{len(fix['float_nodes'])} of {formatting.format_count(fix['layer_count'], 'layer')} in float"
    lines = [f"Wrote {fix['path']}, with {layers}." if fix["path"] else f"{layers} give {format_db(fix['sqnr_db'])}."]
    before, after = fix["before"], fix["after"]
    if before and after:
        lines += [
            f"{label} on {fix['confirmed_on']}: {_format_cost(cost)}"
            for label, cost in (("before", before), ("after", after))
        ]
    return lines


def _format_cost(cost: ModelCost) -> str:
    size, latency = formatting.format_bytes(cost["bytes"]), formatting.format_milliseconds(cost["latency_ms"])
    text = f"{format_db(cost['sqnr_db'])}, {size}, {latency}"
    if cost["saturated_sqnr_db"] is None:
        return text
    return (
        f"{text}. That SQNR needs a CPU with VNNI, or the session config entry session.x64quantprecision=1: here,"
        f" the default int8 kernels saturate and give {format_db(cost['saturated_sqnr_db'])}"
    )


def format_exclusion_lists(report: AccuracyReport) -> list[str]:
    """Return the arguments with which ONNX Runtime's tools or NNCF leave the same layers in float, as Python."""
    if not (fix := report["fix"]) or fix["reachable_sqnr_db"] < (report["min_sqnr_db"] or 0):
        return []
    lists = {"nodes_to_exclude": fix["nodes_to_exclude"], "op_block_list": fix["op_block_list"]}
    return [f"{parameter}={names!r}" for parameter, names in lists.items() if names]


def format_runtime_summary(runtime: RuntimePrecision) -> str:
    def describe_time(time_us: float) -> str:
        share = time_us / runtime["kernel_time_us"] if runtime["kernel_time_us"] else 0
        return f"{formatting.format_microseconds(time_us)} ({share:.0%})"

    def describe_nodes(nodes: list[RuntimeNode], singular: str, plural: str = "") -> str:
        count = formatting.format_count(len(nodes), singular, plural)
        return f"{count} {describe_time(sum(node['time_us'] or 0 for node in nodes))}"

    latencies = [
        f"the {role} takes {formatting.format_milliseconds(latency_ms)}"
        for role, latency_ms in (
            ("candidate", runtime["candidate_latency_ms"]),
            ("reference", runtime["reference_latency_ms"]),
        )
        if latency_ms is not None
    ]
    return (
        f"On {runtime['engine']}, {' and '.join(latencies)}. Of the candidate's kernel time, integer layers take"
        f" {describe_time(runtime['integer_time_us'])}, {describe_nodes(runtime['float_layers'], 'float layer')},"
        f" and {describe_nodes(runtime['unfused_quantizers'], 'unfused quantizer')}."
    )


def describe_tensor(tensor: TensorError, gain_db: float | None) -> list[tuple[str, str]]:
    """Return the labeled properties of a tensor or a weight."""
    rows = [
        ("shape", formatting.format_shape(tensor["shape"])),
        ("in the candidate", tensor["candidate_name"]),
        ("SQNR", format_db(tensor["sqnr_db"])),
        ("cosine", f"{tensor['cosine']:.6f}"),
        ("max error", f"{tensor['max_abs_error']:.3g}"),
    ]
    if local := tensor["local"]:
        metrics = f"cosine {local['cosine']:.6f}, max error {local['max_abs_error']:.3g}"
        rows.append(("layer alone", f"{format_db(local['sqnr_db'])}, {metrics}"))
    if gain_db is not None:
        rows.append(("gain in float", f"{format_gain(gain_db)} at the output"))
    rows.append(("values", f"{tensor['minimum']:.4g} to {tensor['maximum']:.4g}"))
    if quantizer := tensor["quantizer"]:
        scales = dict.fromkeys(f"{scale:.4g}" for scale in (quantizer["min_scale"], quantizer["scale"]))
        rows += [
            ("quantizer", f"{_format_storage(tensor)}, {format_db(quantizer['sqnr_db'])} alone"),
            ("scale", " to ".join(scales)),
            ("zero point", "varies" if quantizer["zero_point"] is None else f"{quantizer['zero_point']:g}"),
            ("range", f"{quantizer['range_low']:.4g} to {quantizer['range_high']:.4g}"),
            ("clipped", format_share(quantizer["clipped_share"])),
            ("levels used", f"{quantizer['levels_used']} of {quantizer['level_count']}"),
        ]
        if (channels := quantizer["channels"]) and channels["max_to_median"]:
            ratio = f"the largest is {channels['max_to_median']:g} times the median"
            more = ", …" if channels["outlier_count"] > len(channels["outliers"]) else ""
            rows.append(("channels", f"{channels['count']} on axis {channels['axis']}; {ratio}"))
            rows.append(("outliers", ", ".join(map(str, channels["outliers"])) + more or "none"))
    if half := tensor["f16"]:
        rows += [
            ("f16 headroom", "unlimited" if half["headroom"] is None else f"{half['headroom']:.3g}×"),
            ("flushed to 0", format_share(half["flushed_share"])),
            ("subnormal", format_share(half["subnormal_share"])),
        ]
    if tensor["is_recomputed"]:
        rows.append(("source", "fused away in a plan, and recomputed from its stored tensors"))
    return rows
