"""Each command's handler, which turns parsed arguments into a call. False means that the command's check failed."""

import os
from argparse import Namespace
from dataclasses import replace

from stridescope import __version__
from stridescope.errors import InputError
from stridescope.overrides import OVERRIDE_KINDS
from stridescope.reports.recording import CAPTURE_SUFFIX, CaptureOptions, ReportFilter
from stridescope_inspector.cli import commands
from stridescope_inspector.cli.arguments import create_job
from stridescope_inspector.cli.debug_commands import DebugCommands
from stridescope_inspector.input_parsing import merge_input_specs, parse_input_spec


def handle_window(args: Namespace) -> None:
    if args.version:
        print(f"stridescope {__version__}")
        return
    from stridescope_inspector.cli.launch import open_window  # The commands need no view-models.

    args.file, *other_paths = args.files or [None]
    # Otherwise a mistyped command would open a window.
    if other_paths and (missing_paths := [path for path in args.files if not os.path.exists(path)]):
        raise InputError(f"{missing_paths[0]} is not a file or a command (see stridescope --help)")
    open_window(create_job(args), args.screenshot, other_paths)


def handle_report(args: Namespace) -> bool:
    report_filter = ReportFilter(args.after, args.filter)
    capture_options = CaptureOptions(args.tensors, args.weights, tuple(args.tensor))
    job = replace(create_job(args), loads_passes=bool(args.after or (args.output and not args.no_passes)))
    if args.output:
        return commands.write_report(job, args.output, report_filter, capture_options)
    if any(capture_options):
        raise InputError(
            f"tensors and weights go into a capture; add -o NAME{CAPTURE_SUFFIX} (see stridescope report --help)"
        )
    return commands.print_report(job, report_filter)


def handle_summary(args: Namespace) -> None:
    from stridescope_inspector.cli.summary_commands import print_summary  # No other command needs its imports.

    print_summary(create_job(args), args.json)


def handle_sweep(args: Namespace) -> None:
    from stridescope_inspector.cli.summary_commands import print_sweep

    print_sweep(create_job(args), args.dims, args.sizes, args.json)


def handle_diff(args: Namespace) -> bool:
    from stridescope_inspector.cli.diff_command import run_diff  # No other command needs the matcher.

    return run_diff(create_job(args, args.output), args)


def handle_accuracy(args: Namespace) -> bool:
    from stridescope_inspector.cli.accuracy_command import run_accuracy

    return run_accuracy(args)


def handle_run(args: Namespace) -> bool:
    return commands.run_model(create_job(args, args.output), args.output)


def handle_bench(args: Namespace) -> bool:
    return commands.benchmark_model(create_job(args), args.json)


def handle_verify(args: Namespace) -> bool:
    with DebugCommands(create_job(args), args.json) as debugger:
        return debugger.verify_model(args.expect, not args.no_oracle)


def handle_memcheck(args: Namespace) -> bool:
    with DebugCommands(create_job(args), args.json) as debugger:
        return debugger.check_memory()


def handle_blame(args: Namespace) -> bool:
    with DebugCommands(create_job(args), args.json) as debugger:
        return debugger.blame_fault()


def handle_reduce(args: Namespace) -> bool:
    with DebugCommands(create_job(args), args.json) as debugger:
        return debugger.reduce_model(args.output)


def handle_value(args: Namespace) -> None:
    with DebugCommands(create_job(args), args.json) as debugger:
        debugger.print_value(args.node, args.show, args.output)


def handle_kernel(args: Namespace) -> None:
    with DebugCommands(create_job(args, args.output), as_json=False) as debugger:
        debugger.print_kernel(args.node, args.output)


def handle_what_if(args: Namespace) -> bool:
    values = {kind: getattr(args, get_override_dest(kind)) for kind in OVERRIDE_KINDS}
    values_by_kind = {kind: value for kind, value in values.items() if value is not None}
    job = create_job(args, args.output)
    options = replace(
        job.options,
        optimization_level=args.use_level or job.options.optimization_level,
        thread_count=args.use_threads or job.options.thread_count,
    )
    if args.node is None and "skip" in values_by_kind:
        options = options.disable_passes([values_by_kind.pop("skip")])
    with DebugCommands(job, args.json) as debugger:
        return debugger.run_what_if(args.node, values_by_kind, args.source, args.output, options)


def get_override_dest(kind: str) -> str:
    """Return the attribute of the parsed arguments for an override. The prefix keeps `kernel` apart from `--kernel`."""
    return f"override {kind}"


def handle_shapes(args: Namespace) -> bool:
    job = create_job(args)
    input_specs = [merge_input_specs(job.input_spec, parse_input_spec(text)) for text in args.runs]
    with DebugCommands(job, args.json) as debugger:
        return debugger.run_shapes(input_specs)


def handle_tune(args: Namespace) -> None:
    commands.tune_kernels(create_job(args), args.rounds)


def handle_devices(args: Namespace) -> None:
    commands.print_devices(args.engine)
