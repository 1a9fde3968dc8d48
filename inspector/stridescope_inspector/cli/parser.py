"""The command line's grammar: a subparser for each command, and a parser for the window."""

import argparse
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn, get_args, override

from stridescope.debug.records import ValueView
from stridescope.errors import InputError
from stridescope.options import ENGINES, OPTIMIZATION_LEVELS, POLICIES, PRECISIONS
from stridescope.overrides import KINDS_WITH_VALUE, OVERRIDE_KINDS
from stridescope_inspector.cli import file_commands, handlers
from stridescope_inspector.cli.arguments import (
    add_engine_option,
    add_job_options,
    parse_count,
    parse_decibels,
    parse_percentage,
    parse_positive_int,
)
from stridescope_inspector.exports.registry import SUFFIXES
from stridescope_inspector.worker.transport import raise_gc_thresholds

_OVERRIDE_FLAGS = {
    "--in-place": "in-place",
    "--no-in-place": "no-in-place",
    "--no-fusion": "no-fusion",
    "--format": "format",
    "--use-kernel": "kernel",
    "--f32": "f32",
    "--skip": "skip",
    "--waive": "waive",
}


class _RaisingParser(ArgumentParser):
    """Raises InputError, which is printed as one line, where argparse prints the usage and exits."""

    @override
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


class Subcommand(NamedTuple):
    summary: str
    add_arguments: Callable[[ArgumentParser], None]
    handler: Callable[[Namespace], bool | None]


def parse_arguments(argv: list[str]) -> Namespace:
    """Parse `argv`. The result's `handler` runs the command, or opens the window if there is none."""
    # argparse cannot combine subcommands with optional files, so the window has a parser of its own.
    if not argv or argv[0] not in COMMANDS:
        return _create_window_parser().parse_intermixed_args(argv)
    raise_gc_thresholds()
    parser = _RaisingParser(prog="stridescope")
    subparsers = parser.add_subparsers()
    for name, command in COMMANDS.items():
        description = f"{command.summary[0].upper()}{command.summary[1:]}."
        subparser = subparsers.add_parser(name, description=description)
        subparser.set_defaults(handler=command.handler)
        # Adding the arguments of every command would slow start-up.
        if name == argv[0]:
            command.add_arguments(subparser)
    args, unrecognized = parser.parse_known_args(argv)
    if unrecognized:
        # This reports them with the command's own name. Before Python 3.12.7, `diff A --json B` needs it too.
        return subparsers.choices[argv[0]].parse_intermixed_args(argv[1:])
    return args


def _create_window_parser() -> ArgumentParser:
    parser = _RaisingParser(
        prog="stridescope",
        usage="%(prog)s [FILE ...] [options]\n       %(prog)s COMMAND [--help] ...",
        description="Inspect a neural network's layouts, padding, in-place decisions and time.",
        epilog="commands:\n" + "\n".join(f"  {name:<10}{command.summary}" for name, command in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("files", nargs="*", metavar="FILE", help="models, captures or reports to open, each in a tab")
    parser.add_argument("--screenshot", type=Path, metavar="OUT.png", help="save the finished window, and exit")
    _add_profile(parser)
    parser.add_argument("--version", action="store_true", help="print the version, and exit")
    add_job_options(parser, allows_no_run=True)
    parser.set_defaults(handler=handlers.handle_window)
    return parser


def _add_model(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="MODEL", help="the model file")
    add_job_options(parser, allows_no_run=False)


def _add_model_or_recording(parser: ArgumentParser, metavar: str) -> None:
    parser.add_argument(
        "file", metavar=metavar, help="a model, a capture, a JSON report or another engine's saved graph"
    )
    _add_profile(parser)
    add_job_options(parser, allows_no_run=True)


def _add_profile(parser: ArgumentParser) -> None:
    help_text = "the saved times of the file, if it is TensorRT's layer information or ONNX Runtime's optimized model"
    parser.add_argument("--profile", metavar="PROFILE.json", help=help_text)


def _add_node(parser: ArgumentParser) -> None:
    parser.add_argument("node", metavar="NODE", help="its id, its name in the file, or the name of its output")


def _add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _add_output(parser: ArgumentParser, metavar: str, help_text: str, is_required: bool = False) -> None:
    parser.add_argument("-o", "--output", type=Path, metavar=metavar, required=is_required, help=help_text)


def _add_model_and_json(parser: ArgumentParser) -> None:
    _add_model(parser)
    _add_json(parser)


def _add_report_arguments(parser: ArgumentParser) -> None:
    _add_model_or_recording(parser, "FILE")
    _add_output(parser, "OUT", f"a file to write: {' '.join(SUFFIXES)}")
    add = parser.add_argument
    add("--pass", dest="after", metavar="NAME", help="the graph after this pass, instead of the final plan")
    add("--no-passes", action="store_true", help="omit another engine's passes from the file, which is faster")
    add("--filter", metavar="REGEX", help="only the nodes with a match in some column")
    add = parser.add_argument_group("for a capture").add_argument
    add("--tensors", action="store_true", help="include every node's output, and the inputs")
    add("--tensor", action="append", default=[], metavar="NODE", help="include this node's output; may be repeated")
    add("--weights", action="store_true", help="include the weights")


def _add_summary_arguments(parser: ArgumentParser) -> None:
    _add_model_or_recording(parser, "FILE")
    _add_json(parser)


def _add_sweep_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="MODEL", help="the model file")
    parser.add_argument("dims", nargs="*", metavar="DIM", help="dynamic dims; with none, a decoder's context length")
    parser.add_argument("--sizes", metavar="1,16..512", help="a range doubles, or has a step, as in 100..500:100")
    add_job_options(parser, allows_no_run=True)
    _add_json(parser)


def _add_b_options(parser: ArgumentParser, b_name: str, a_name: str) -> Callable[..., object]:
    """Add the options that `derive_b_options` reads, and return the function that adds more to their group."""
    add = parser.add_argument_group(f"for {b_name} only, instead of the options above").add_argument
    help_text = f"{b_name} starts from that engine's defaults, with {a_name}'s inputs and threads"
    add("--b-engine", choices=ENGINES, help=help_text)
    add("--b-threads", type=parse_positive_int, metavar="N")
    add("--b-optimization-level", choices=OPTIMIZATION_LEVELS)
    add("--b-device", metavar="DEVICE")
    add("--b-precision", choices=PRECISIONS)
    add("--b-policy", choices=POLICIES)
    add("--b-disable-pass", action="append", default=[], metavar="NAME")
    return add


def _add_accuracy_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="REFERENCE", help="the float model")
    add("candidate", nargs="?", metavar="CANDIDATE", help="its quantized or f16 form; by default REFERENCE in f16")
    _add_json(parser)
    add("--sensitivity", action="store_true", help="rank the layers by the gain from keeping each one in float")
    add("--min-sqnr", type=parse_decibels, metavar="DB", help="exit with status 1 if an output stays below this")
    help_text = "OUT.onnx is a mixed-precision model that reaches --min-sqnr; .html .json .csv .stridescope are reports"
    add("-o", "--output", type=Path, action="append", default=[], metavar="OUT", help=f"{help_text}; may be repeated")
    add_job_options(parser, allows_no_run=False)
    _add_b_options(parser, "CANDIDATE", "REFERENCE")
    parser.epilog = "--inputs may name a directory that has a .npz or .npy file for each sample."


def _add_diff_arguments(parser: ArgumentParser) -> None:
    _add_model_or_recording(parser, "A")
    _add_json(parser)
    _add_output(parser, "OUT", "also write a .json or .md file")
    parser.add_argument("other", nargs="?", metavar="B", help="what to compare it with; by default the same file")
    parser.add_argument("--window", action="store_true", help="show both graphs, linked")
    parser.add_argument("--screenshot", type=Path, metavar="OUT.png", help="save that window, and exit")
    add = _add_b_options(parser, "B", "A")
    add("--b-profile", metavar="PROFILE.json")
    add("--b-inputs", metavar="IN.npz")
    for flag, metavar in (("--b-shape", "NAME=1,3,224,224"), ("--b-dim", "NAME=128")):
        add(flag, action="append", default=[], metavar=metavar)
    add = parser.add_argument_group("limits: exit with status 1 if B exceeds one").add_argument
    add("--max-new-copies", type=parse_count, metavar="N", help="nodes that copy in B and not in A")
    add("--max-memory-growth", type=parse_percentage, metavar="PERCENT", help="of the arena")
    add("--max-slowdown", type=parse_percentage, metavar="PERCENT", help="of the latency, beyond its measured IQR")


def _add_run_arguments(parser: ArgumentParser) -> None:
    _add_model(parser)
    _add_output(parser, "OUT.npz", "the outputs, keyed by name", is_required=True)


def _add_verify_arguments(parser: ArgumentParser) -> None:
    _add_model_and_json(parser)
    parser.add_argument("--expect", metavar="OUT.npz", help="outputs by name, to use as the oracle")
    parser.add_argument("--no-oracle", action="store_true", help="do not compare with ONNX Runtime, OpenVINO or LiteRT")


def _add_reduce_arguments(parser: ArgumentParser) -> None:
    _add_model_and_json(parser)
    _add_output(parser, "SMALL.onnx", "or SMALL.xml for an IR; its inputs are written next to it", is_required=True)


def _add_value_arguments(parser: ArgumentParser) -> None:
    _add_model_and_json(parser)
    _add_node(parser)
    _add_output(parser, "OUT.npy", "a file to save it in")
    parser.add_argument(
        "--show", choices=get_args(ValueView), default="logical", help="raw is the whole buffer, as it is stored"
    )


def _add_kernel_arguments(parser: ArgumentParser) -> None:
    _add_model(parser)
    _add_node(parser)
    _add_output(parser, "OUT.cl", "a file to save it in")


def _add_what_if_arguments(parser: ArgumentParser) -> None:
    _add_model_and_json(parser)
    parser.add_argument(
        "node", nargs="?", metavar="NODE", help="its id or name; omit it for a change to the whole model"
    )
    for flag, kind in _OVERRIDE_FLAGS.items():
        dest = handlers.get_override_dest(kind)
        if kind in KINDS_WITH_VALUE:
            parser.add_argument(flag, dest=dest, metavar="NAME", help=OVERRIDE_KINDS[kind])
        else:
            parser.add_argument(flag, dest=dest, action="store_const", const="", help=OVERRIDE_KINDS[kind])
    parser.add_argument("--use-level", choices=OPTIMIZATION_LEVELS, help="change ONNX Runtime's optimization level")
    parser.add_argument("--use-threads", type=parse_positive_int, metavar="N", help="change another engine's threads")
    parser.add_argument("--source", metavar="FILE.cl", help="run this source instead of the node's kernel")
    _add_output(parser, "OUT.json", "save the overrides, for --overrides")


def _add_shapes_arguments(parser: ArgumentParser) -> None:
    _add_model_and_json(parser)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="batch=2,sequence=8 or image=1x3x64x64 or a .npz file")


def _add_tune_arguments(parser: ArgumentParser) -> None:
    _add_model(parser)
    parser.add_argument("--rounds", type=parse_positive_int, metavar="N", help="candidates to try for each kernel")


COMMANDS = {
    "report": Subcommand(
        "print each node's layout, in-place verdict and time, or write them to a file",
        _add_report_arguments,
        handlers.handle_report,
    ),
    "summary": Subcommand(
        "total time, FLOPs, bytes and parameters by op, block and dtype",
        _add_summary_arguments,
        handlers.handle_summary,
    ),
    "sweep": Subcommand(
        "measure latency and memory at several sizes of a dim, or a decoder's prefill and decode",
        _add_sweep_arguments,
        handlers.handle_sweep,
    ),
    "diff": Subcommand(
        "compare two models, engines, captures or sets of options, and fail on regressions",
        _add_diff_arguments,
        handlers.handle_diff,
    ),
    "info": Subcommand(
        "print the file's producer, opsets, metadata, inputs, outputs and initializers",
        file_commands.add_info_arguments,
        file_commands.handle_info,
    ),
    "extract": Subcommand(
        "write a subgraph as a model of its own, with the values of its inputs",
        file_commands.add_extract_arguments,
        file_commands.handle_extract,
    ),
    "accuracy": Subcommand(
        "find the layers that quantization or f16 hurts, and write a model that keeps them in float",
        _add_accuracy_arguments,
        handlers.handle_accuracy,
    ),
    "run": Subcommand("run the model and save its outputs", _add_run_arguments, handlers.handle_run),
    "bench": Subcommand(
        "time the model, host arrays in to host arrays out", _add_model_and_json, handlers.handle_bench
    ),
    "verify": Subcommand(
        "compare every node with numpy, and name the first that is wrong", _add_verify_arguments, handlers.handle_verify
    ),
    "memcheck": Subcommand(
        "find a node that writes outside its window, or reads uninitialized memory",
        _add_model_and_json,
        handlers.handle_memcheck,
    ),
    "blame": Subcommand(
        "find the one decision whose reversal fixes a model that fails verification",
        _add_model_and_json,
        handlers.handle_blame,
    ),
    "reduce": Subcommand(
        "reduce a failing model to the smallest that fails in the same way",
        _add_reduce_arguments,
        handlers.handle_reduce,
    ),
    "value": Subcommand(
        "print statistics of a node's output or an initializer, or save it", _add_value_arguments, handlers.handle_value
    ),
    "kernel": Subcommand("print a node's OpenCL source", _add_kernel_arguments, handlers.handle_kernel),
    "what-if": Subcommand(
        "override a decision, a rule or a kernel, and compare time, copies, memory and error",
        _add_what_if_arguments,
        handlers.handle_what_if,
    ),
    "shapes": Subcommand(
        "run several input shapes in sequence, and list the verdicts and paddings that change",
        _add_shapes_arguments,
        handlers.handle_shapes,
    ),
    "tune": Subcommand(
        "search kernel parameters for this device, and save the result", _add_tune_arguments, handlers.handle_tune
    ),
    "devices": Subcommand("list the devices, best first", add_engine_option, handlers.handle_devices),
}
