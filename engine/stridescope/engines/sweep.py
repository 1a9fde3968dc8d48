"""Measuring one model, on any engine, at several sizes of a dim or at several context lengths."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from stridescope.document import Document, InputRecord, create_document
from stridescope.engines import dispatch
from stridescope.engines.dispatch import AnySession
from stridescope.errors import InputError, StridescopeError
from stridescope.ir.types import DTYPES, Array
from stridescope.messages import (
    KernelEndMessage,
    KernelStartMessage,
    ProgressGenerator,
    ProgressMessage,
    apply_message,
)
from stridescope.reports import formatting
from stridescope.reports.layout import ReportNode, merge_run_record, replay_stages
from stridescope.reports.summary.cache import find_cache
from stridescope.reports.summary.memory import summarize_memory
from stridescope.reports.sweep_records import (
    CONTEXT_AXIS,
    MAX_SIZE_COUNT,
    SweepPoint,
    SweepResult,
    SweepSeries,
    SweepSpec,
    VerdictChange,
)
from stridescope.runtime.inputs import infer_dims_from_shapes, require_known_names
from stridescope.session.inputs import ProvidedInputs
from stridescope.session.session import Session

_DEFAULT_CONTEXT_LENGTHS = (32, 64, 128, 256, 512)
_CACHE_SWITCH_INPUT = "use_cache_branch"
"""A merged decoder from Optimum has this input, which selects its decode branch."""


class _Case(NamedTuple):
    """The inputs of one point."""

    size: int
    dims: dict[str, int]
    arrays: Mapping[str, Array] = {}
    token_input: str | None = None


def run_sweep(session: AnySession, spec: SweepSpec, run: bool = True) -> ProgressGenerator[SweepResult]:
    """Plan the model at each size and, if `run` is set, time it. A size that the model rejects gets an `error`.

    Inputs with a dynamic shape are random. Other dims keep the session's sizes, unless they depend on a swept one.

    Raises:
        InputError: `spec` names an unknown dim or has an invalid size, or names none and the model is not a decoder.
        StridescopeError: The model fails at every size. This is the error of the first.
    """
    if len(spec.sizes) > MAX_SIZE_COUNT or any(size < (0 if spec.dims else 1) for size in spec.sizes):
        raise InputError(f"a sweep takes up to {MAX_SIZE_COUNT} sizes, none negative and no context length of 0")
    baseline = yield from _record_document(session, run=False)
    cases_by_series = _list_dim_cases(baseline, spec) if spec.dims else _list_context_cases(baseline, spec)
    provided = (session if isinstance(session, Session) else session.reference).read_provided_inputs()
    case_count, completed_count = sum(map(len, cases_by_series.values())), 0
    axis, series_list, errors = ", ".join(spec.dims) or CONTEXT_AXIS, [], []
    for name, cases in cases_by_series.items():
        points: list[SweepPoint] = []
        previous_nodes: Mapping[str, ReportNode] = {}
        for case in cases:
            label = f"Sweeping {axis}={case.size}" + ("" if spec.dims else f", {name}")
            yield ProgressMessage(label, completed_count, case_count)
            completed_count += 1
            try:
                case_session = _create_case_session(session, baseline, provided, case)
                document = yield from _record_document(case_session, run)
            except StridescopeError as error:
                errors.append(error)
                points.append(_create_point(case.size, str(error)))
                continue
            nodes = merge_run_record(replay_stages(document["stages"]), document["outcome"])
            points.append(_build_point(case, document) | {"changes": _find_changes(previous_nodes, nodes)})
            previous_nodes = nodes
        series_list.append(SweepSeries(name=name, points=points))
    if len(errors) == case_count:
        raise errors[0]
    device = baseline["device"]
    return SweepResult(
        axis=axis, device=device and formatting.format_device(device, baseline.get("engine")), series=series_list
    )


def _record_document(session: AnySession, run: bool) -> ProgressGenerator[Document]:
    """Forward only the kernel messages, by which a client attributes a crash or a timeout."""
    document = create_document()
    for message in dispatch.stream_inspection(session, run):
        apply_message(document, message)
        if isinstance(message, KernelStartMessage | KernelEndMessage):
            yield message
    return document


def _get_inputs_and_dims(document: Document) -> tuple[list[InputRecord], dict[str, int]]:
    """Return the declared inputs, and the size of each dynamic dim in the document's run."""
    model, run = document["model"], document["outcome"]
    assert model is not None and run is not None
    if not model["dims"]:
        raise InputError("the model has no dynamic dims, so there is nothing to sweep")
    return model["inputs"], {name: run["dims"].get(name, 1) for name in model["dims"]}


def _list_dim_cases(baseline: Document, spec: SweepSpec) -> dict[str, list[_Case]]:
    inputs, dims = _get_inputs_and_dims(baseline)
    require_known_names(dict.fromkeys(spec.dims), dims, "dynamic dim")
    is_image = any(len(record["shape"]) > 3 and spec.dims[0] in record["shape"][1:] for record in inputs)
    sizes = spec.sizes or _choose_sizes(dims[spec.dims[0]], includes_one=not is_image)
    return {"run": [_Case(size, dict.fromkeys(spec.dims, size)) for size in sorted(set(sizes))]}


def _choose_sizes(current_size: int, includes_one: bool) -> set[int]:
    if current_size < 8:
        return {1, 2, 4, 8, 16}
    # Many models accept only multiples of a power of two.
    powers = (1 << exponent for exponent in range(current_size.bit_length() + 1))
    sizes = {current_size, *(size for size in powers if current_size <= 8 * size <= 16 * current_size)}
    return sizes | {1} if includes_one else sizes


def _list_context_cases(baseline: Document, spec: SweepSpec) -> dict[str, list[_Case]]:
    """Prefill computes the whole context from an empty cache, and decode only its last token."""
    inputs, dims = _get_inputs_and_dims(baseline)
    cache = find_cache(baseline)
    if not (cache and cache.past_dims and cache.token_input):
        raise InputError(f"the model has no cache that grows, so name a dim to sweep: {', '.join(dims)}")
    token_name, token_count = cache.token_input["name"], cache.token_input["shape"][1]

    def create_case(context_length: int, new_count: int) -> _Case:
        case_dims = dict.fromkeys(cache.past_dims, context_length - new_count)
        if isinstance(token_count, str):
            case_dims[token_count] = new_count
        switches = {
            record["name"]: np.full((1,) * len(record["shape"]), new_count < context_length, DTYPES[record["dtype"]])
            for record in inputs
            if record["name"] == _CACHE_SWITCH_INPUT
        }
        return _Case(context_length, case_dims, switches, token_name)

    lengths = sorted(set(spec.sizes or _DEFAULT_CONTEXT_LENGTHS))
    # A model that takes a fixed number of tokens leaves prefill to another file.
    if isinstance(token_count, int):
        return {"decode": [create_case(length, token_count) for length in lengths]}
    return {
        "prefill": [create_case(length, length) for length in lengths],
        "decode": [create_case(length, 1) for length in lengths],
    }


def _create_case_session(session: AnySession, baseline: Document, provided: ProvidedInputs, case: _Case) -> AnySession:
    """Return a session with the dims of `case`, and with as many of the baseline's other dims as the model allows."""
    input_types = (session if isinstance(session, Session) else session.reference).compiler.input_types
    static_names = {name for name, type in input_types.items() if type.is_static or not type.is_ranked}
    arrays = {name: array for name, array in provided.arrays.items() if name in static_names} | dict(case.arrays)
    shapes = {name: shape for name, shape in provided.shapes.items() if name in static_names}
    shapes |= {name: array.shape for name, array in arrays.items()}

    def create_session(other_dims: Mapping[str, int]) -> AnySession:
        dims = {**other_dims, **infer_dims_from_shapes(input_types, shapes), **case.dims}
        case_session = session.clone_with_inputs(
            ProvidedInputs(arrays, shapes, _compute_mask_dims(baseline, dims) | dims)
        )
        dispatch.validate_inputs(case_session)
        return case_session

    try:
        return create_session({**dict(_iterate_independent_dims(baseline, case)), **provided.dims})
    except InputError:
        return create_session(provided.dims)


def _compute_mask_dims(baseline: Document, dims: Mapping[str, int]) -> dict[str, int]:
    """A decoder's mask covers the cached and the new tokens. With a fused attention op, no shape implies that."""
    cache = find_cache(baseline)
    if not (cache and cache.past_dims and cache.token_input):
        return {}
    sizes = (cache.past_dims[0], cache.token_input["shape"][1])
    if any(isinstance(size, str) and size not in dims for size in sizes):
        return {}
    total = sum(dims[size] if isinstance(size, str) else size for size in sizes)
    inputs, known_dims = _get_inputs_and_dims(baseline)
    masks = (record for record in inputs if "mask" in record["name"] and "encoder" not in record["name"])
    return {str(mask["shape"][-1]): total for mask in masks if mask["shape"] and mask["shape"][-1] in known_dims}


def _iterate_independent_dims(baseline: Document, case: _Case) -> Iterator[tuple[str, int]]:
    """Omit the dims that may be tied to a swept one: those of masks, and those of other inputs with an equal size."""
    inputs, dims = _get_inputs_and_dims(baseline)
    cache, swept_sizes = find_cache(baseline), {dims[name] for name in case.dims}
    # In a context sweep, only inputs such as position_ids follow the token count; an encoder's output does not.
    token_inputs = [record for record in inputs if len(record["shape"]) <= 2 or "position" in record["name"]]
    for name, size in dims.items():
        records = [record for record in inputs if name in record["shape"] and "mask" not in record["name"]]
        is_sibling = any(size in case.dims for record in records for size in record["shape"])
        is_history = bool(cache and name in cache.past_dims)
        is_encoded = case.token_input and records and not any(name in record["shape"] for record in token_inputs)
        if is_sibling or is_history or is_encoded or (records and size not in swept_sizes):
            yield name, size


def _create_point(size: int, error: str | None) -> SweepPoint:
    return SweepPoint(
        size=size, error=error, dims={}, latency_ms=None, latency_spread_ms=None, kernel_time_ms=None,
        tokens_per_second=None, weight_bytes=None, activation_bytes=None, cache_bytes=None, copy_kernels=None,
        changes=[],
    )  # fmt: skip


def _build_point(case: _Case, document: Document) -> SweepPoint:
    run, memory = document["outcome"], summarize_memory(document)
    assert run is not None
    latency_ms = run["summary"]["latency_ms"]
    token_shape = next((record["shape"] for record in run["inputs"] if record["name"] == case.token_input), None)
    token_count = token_shape and int(token_shape[0]) * int(token_shape[1])
    return _create_point(case.size, None) | {
        "dims": run["dims"],
        "latency_ms": latency_ms,
        "latency_spread_ms": run["timing"]["latency_spread_ms"] if run["timing"] else None,
        "kernel_time_ms": run["summary"]["kernel_time_ms"],
        "tokens_per_second": token_count * 1e3 / latency_ms if token_count and latency_ms else None,
        "weight_bytes": memory["weight_bytes"],
        "activation_bytes": memory["activation_bytes"],
        "cache_bytes": memory["cache_bytes"],
        "copy_kernels": run["summary"]["copy_kernels"],
    }


def _find_changes(before: Mapping[str, ReportNode], after: Mapping[str, ReportNode]) -> list[VerdictChange]:
    changes: dict[tuple[str, str, str], VerdictChange] = {}
    for node_id, node in after.items():
        old_verdict, verdict = before[node_id]["in_place"] if node_id in before else None, node["in_place"]
        if not (old_verdict and verdict) or {old_verdict["actual"], verdict["actual"]} != {True, False}:
            continue
        old, new = ("copy", "in place") if verdict["actual"] else ("in place", "copy")
        change = VerdictChange(
            op=node["op"], before=old, after=new, rule=verdict["rule"], reason=verdict["reason"], nodes=[]
        )
        changes.setdefault((node["op"], new, verdict["rule"]), change)["nodes"].append(node_id)
    return list(changes.values())
