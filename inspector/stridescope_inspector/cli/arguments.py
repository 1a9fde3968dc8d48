"""The options that every command on a model shares, and the parsers of numeric values."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace, _ActionsContainer
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from stridescope.errors import InputError
from stridescope.files import read_text
from stridescope.options import ENGINES, OPTIMIZATION_LEVELS, OWN_ENGINE, POLICIES, PRECISIONS, InputSpec, Options
from stridescope.overrides import read_overrides
from stridescope_inspector.cli.media_arguments import add_media_inputs, add_media_options
from stridescope_inspector.input_parsing import parse_input_options
from stridescope_inspector.worker.job import DEFAULT_KERNEL_TIMEOUT_SECONDS, Job


def parse_positive_int(text: str) -> int:
    return _parse_number(text, int, lambda number: number > 0, "a positive integer")


def parse_positive_float(text: str) -> float:
    return _parse_number(text, float, lambda number: number > 0, "a positive number")


def parse_count(text: str) -> int:
    return _parse_number(text, int, lambda number: number >= 0, "a non-negative integer")


def parse_percentage(text: str) -> float:
    return _parse_number(
        text, lambda text: float(text.removesuffix("%")), lambda number: number >= 0, "a non-negative percentage"
    )


def parse_decibels(text: str) -> float:
    return _parse_number(text, lambda text: float(text.lower().removesuffix("db")), math.isfinite, "a number of dB")


def _parse_number[Number](
    text: str, convert: Callable[[str], Number], is_valid: Callable[[Number], bool], expected: str
) -> Number:
    with suppress(ValueError):
        if is_valid(number := convert(text)):
            return number
    # For a ValueError, argparse would print the name of the parsing function.
    raise ArgumentTypeError(f"expected {expected}, not {text!r}")


def add_engine_option(parser: _ActionsContainer) -> None:
    parser.add_argument(
        "--engine", choices=ENGINES, default=OWN_ENGINE, help="opencl, the default, is Stridescope's own"
    )


def add_repeatable_option(parser: _ActionsContainer, flag: str, metavar: str, help_text: str, dest: str = "") -> None:
    parser.add_argument(
        flag, dest=dest or None, action="append", default=[], metavar=metavar, help=f"{help_text}; may be repeated"
    )


def add_input_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("inputs")
    group.add_argument("--inputs", metavar="IN.npz", help="input arrays by name; missing ones get random values")
    add_repeatable_option(group, "--shape", "NAME=1,3,224,224", "the shape of an input")
    add_repeatable_option(group, "--dim", "NAME=128", "the size of a dynamic dim")
    add_media_options(parser)


def create_input_spec(args: Namespace) -> InputSpec:
    return add_media_inputs(parse_input_options(args.inputs, args.shape, args.dim), args)


def add_job_options(parser: ArgumentParser, allows_no_run: bool) -> None:
    add_input_options(parser)
    group = parser.add_argument_group("compilation")
    add_repeatable_option(group, "--disable-pass", "NAME", "skip a pass")
    add_repeatable_option(group, "--kernel", "NODE=FILE.cl", "run this source instead of a node's kernel")
    add_engine_option(group)
    group.add_argument("--device", help="an id from `stridescope devices`, cpu, gpu, reference, or part of a name")
    group.add_argument(
        "--optimization-level", choices=OPTIMIZATION_LEVELS, default=Options.optimization_level, help="of ONNX Runtime"
    )
    group.add_argument("--threads", type=parse_positive_int, metavar="N", help="CPU threads of another engine")
    group.add_argument("--precision", choices=PRECISIONS, default=Options.precision, help="of stored tensors")
    group.add_argument("--policy", choices=POLICIES, help=f"which in-place rules apply (default: {Options.policy})")
    group.add_argument("--overrides", metavar="FILE", help="saved overrides of the passes' decisions")
    group.add_argument(
        "--kernel-timeout",
        type=parse_positive_float,
        default=DEFAULT_KERNEL_TIMEOUT_SECONDS,
        metavar="SECONDS",
        help="stop a kernel that runs for longer (default: %(default)g)",
    )
    parser.set_defaults(no_run=False)
    if allows_no_run:
        group.add_argument("--no-run", action="store_true", help="compile and plan, but launch nothing")


def create_job(args: Namespace, output_path: Path | None = None) -> Job:
    kernel_paths = dict(map(_parse_kernel_option, args.kernel))
    kernels = tuple((node_name, read_text(path)) for node_name, path in kernel_paths.items())
    overrides = () if args.overrides is None else read_overrides(args.overrides)
    policy = args.policy or Options.policy
    return Job(
        args.file,
        Options(
            args.device,
            args.precision,
            policy,
            tuple(args.disable_pass),
            overrides,
            kernels,
            args.engine,
            args.optimization_level,
            args.threads,
        ),
        create_input_spec(args),
        run=not args.no_run,
        kernel_timeout_seconds=args.kernel_timeout,
        sidecar_paths=(*kernel_paths.values(), *filter(None, [args.overrides, vars(args).get("source")])),
        output_path=output_path,
        profile_path=vars(args).get("profile"),
    )


def derive_b_options(options: Options, args: Namespace) -> Options:
    """Return the options of the second model of a comparison, given those of the first."""
    base = options.with_engine(args.b_engine or options.engine)
    # A thread count that applied to A alone would skew the times.
    shared_thread_count = None if base.engine == OWN_ENGINE else options.thread_count
    return replace(
        base,
        device=args.b_device or base.device,
        precision=args.b_precision or base.precision,
        policy=args.b_policy or base.policy,
        disabled_passes=(*base.disabled_passes, *args.b_disable_pass),
        optimization_level=args.b_optimization_level or base.optimization_level,
        thread_count=args.b_threads or shared_thread_count,
    )


def _parse_kernel_option(text: str) -> tuple[str, str]:
    node_name, _, path = text.partition("=")
    if not (node_name and path):
        raise InputError(f"--kernel takes NODE=FILE.cl, not {text!r}")
    return node_name, path
