"""The commands `info` and `extract`, which read a model's file and need not compile it."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path

from stridescope.document import DeclaredTensor, FileRecord
from stridescope.extraction.records import SubgraphSpec
from stridescope.reports import formatting
from stridescope.reports.exporters.terminal import format_table
from stridescope.reports.file_tables import build_initializer_columns, format_declared_type, list_file_properties
from stridescope_inspector.cli.arguments import add_input_options, add_repeatable_option, create_input_spec
from stridescope_inspector.cli.escaping import print_notice
from stridescope_inspector.cli.terminal import execute_in_new_worker, execute_request, get_terminal_width, print_line
from stridescope_inspector.worker import file_requests
from stridescope_inspector.worker.client import Worker
from stridescope_inspector.worker.job import Job
from stridescope_inspector.worker.spawn import ENGINE_SERVICE


def _add_model_and_json(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="MODEL", help="the model file; it may have unknown ops")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_info_arguments(parser: ArgumentParser) -> None:
    _add_model_and_json(parser)
    parser.add_argument("--statistics", action="store_true", help="read each initializer, for its range and moments")


def add_extract_arguments(parser: ArgumentParser) -> None:
    _add_model_and_json(parser)
    for flag, dest, metavar, help_text in (
        ("--from", "from_tensors", "TENSOR", "a tensor that becomes an input (default: the model's inputs)"),
        ("--to", "to_tensors", "TENSOR", "a tensor that becomes an output (default: the model's outputs)"),
        ("--node", "nodes", "LAYER", "instead of tensors, a layer to extract, with those between the given ones"),
    ):
        add_repeatable_option(parser, flag, metavar, help_text, dest)
    output_help = "OUT.xml for an IR; the values of its inputs are written to OUT.inputs.npz"
    parser.add_argument("-o", "--output", type=Path, metavar="OUT.onnx", required=True, help=output_help)
    parser.add_argument("--model-only", action="store_true", help="omit OUT.inputs.npz, so that nothing runs")
    add_input_options(parser)


def handle_info(args: Namespace) -> None:
    job, statistics = Job(args.file), {}
    with Worker(ENGINE_SERVICE) as worker:
        record = execute_request(worker, file_requests.FileRecordRequest(job))
        if args.statistics:
            node_paths = tuple(initializer["node"] for initializer in record["initializers"])
            statistics = execute_request(worker, file_requests.InitializerStatisticsRequest(job, node_paths))
    for message in dict.fromkeys(entry for entry in statistics.values() if isinstance(entry, str)):
        print_notice(message)
    if not args.json:
        _print_file_record(record, statistics)
        return
    initializers: list[object] = [
        {**row, "statistics": None if isinstance(entry := statistics[row["node"]], str) else entry}
        if args.statistics
        else row
        for row in record["initializers"]
    ]
    print(json.dumps({**record, "initializers": initializers}))


def handle_extract(args: Namespace) -> None:
    spec = SubgraphSpec(tuple(args.from_tensors), tuple(args.to_tensors), tuple(args.nodes), not args.model_only)
    job = Job(args.file, input_spec=create_input_spec(args))
    result = execute_in_new_worker(file_requests.ExtractSubgraphRequest(job, args.output, spec))
    for notice in result["notices"]:
        print_notice(notice)
    if args.json:
        print(json.dumps(result))
        return
    print_line(f"wrote {result['model']}, with {formatting.format_count(result['node_count'], 'node')}")
    _print_tensors(result["inputs"], result["outputs"])
    if result["inputs_file"]:
        origin = ", from random inputs of the model" if result["seeded"] else ""
        print_line(f"wrote {result['inputs_file']}{origin}")


def _print_file_record(record: FileRecord, statistics: file_requests.StatisticsByPath) -> None:
    _print_section("", list_file_properties(record))
    _print_section("metadata", record["metadata"].items())
    _print_tensors(record["inputs"], record["outputs"])
    columns = build_initializer_columns(statistics)
    cells = {
        column.title: [formatting.escape_control_characters(column.format_cell(row)) for row in record["initializers"]]
        for column in columns
    }
    if cells := {title: column_cells for title, column_cells in cells.items() if any(column_cells)}:
        numeric_titles = {column.title for column in columns if column.is_numeric}
        print("", *format_table(cells, get_terminal_width(), numeric_titles), sep="\n")


def _print_tensors(inputs: list[DeclaredTensor], outputs: list[DeclaredTensor]) -> None:
    for title, tensors in (("inputs", inputs), ("outputs", outputs)):
        _print_section(title, [(tensor["name"], format_declared_type(tensor)) for tensor in tensors])


def _print_section(title: str, rows: Iterable[tuple[str, str]]) -> None:
    lines = [f"{'  ' if title else ''}{label}: {value}" for label, value in rows]
    for line in [title, *lines] if title and lines else lines:
        print_line(line)
