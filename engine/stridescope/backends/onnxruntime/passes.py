"""ONNX Runtime's graph after each pass. It saves only a final graph, so each step is a session with fewer passes."""

import difflib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import onnx

from stridescope.backends.engine import Arrays
from stridescope.backends.graph import EnginePass
from stridescope.backends.onnxruntime import pass_catalog, protos
from stridescope.backends.onnxruntime.graph_reader import build_engine_graph
from stridescope.backends.onnxruntime.pass_log import read_applied_transformers
from stridescope.backends.onnxruntime.sessions import (
    SessionConfig,
    create_session,
    measure_block_size,
    read_profile,
    read_saved_model,
    run_session,
)
from stridescope.backends.source import SourceModel
from stridescope.errors import InputError, StridescopeError
from stridescope.files import create_scratch_directory

LOAD_PASS_NAME = "Load"
_LOAD_PURPOSE = "Turns Constant nodes into initializers, inlines functions, and drops what no output needs."


def validate_pass_names(config: SessionConfig) -> None:
    """Raise InputError for a disabled pass that ONNX Runtime would ignore, as it does without a message."""
    known_names = list(pass_catalog.PURPOSES)
    for name in config.disabled_passes:
        if name in (LOAD_PASS_NAME, *pass_catalog.REQUIRED_PASSES):
            raise InputError(f"ONNX Runtime's pass {name!r} cannot be disabled")
        if name not in known_names:
            # Another release or provider may have passes that the catalog lacks.
            known_names += read_applied_transformers(replace(config, optimization_level="all", disabled_passes=()))
        if name not in known_names:
            hint = "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(name, known_names, 1))
            raise InputError(f"ONNX Runtime has no pass or rewrite rule {name!r}{hint}")


class PassStepper:
    def __init__(self, source: SourceModel, config: SessionConfig) -> None:
        self._source, self._config = source, config

    @cached_property
    def _transformers(self) -> dict[str, bool]:
        return read_applied_transformers(self._config)

    def list_optional_passes(self) -> list[str]:
        """Include the passes that change nothing, since one of them may take over the pattern of a disabled pass."""
        return self._remove_fixed_passes([*pass_catalog.PURPOSES, *self._transformers])

    def _remove_fixed_passes(self, names: list[str]) -> list[str]:
        fixed_names = {*pass_catalog.REQUIRED_PASSES, *self._config.disabled_passes}
        return [name for name in dict.fromkeys(names) if name not in fixed_names]

    def iterate_passes(self, inputs: Arrays, output_names: list[str]) -> Iterator[EnginePass]:
        optional_names = self._remove_fixed_passes(pass_catalog.add_rules(list(self._transformers)))
        step_names = self._list_steps(optional_names)
        # A rule that is not a step stays enabled, so that its transformer's step shows any change that it makes.
        disabled_names = {name for name in optional_names if name in step_names or name not in pass_catalog.RULES}
        previous_signature = None
        for name in (LOAD_PASS_NAME, *self._insert_disabled_passes(step_names)):
            purpose = pass_catalog.PURPOSES.get(name, "")
            if name in self._config.disabled_passes:
                yield EnginePass(name, None, purpose)
                continue
            disabled_names.discard(name)
            with create_scratch_directory() as directory:
                config = self._make_step_config(Path(directory), disabled_names)
                session = create_session(config)
                model = read_saved_model(config)
                run = None
                if (signature := _compute_signature(model.graph)) != previous_signature:
                    # A graph that a later pass repairs may not run. Its declared shapes are shown then.
                    with suppress(StridescopeError):
                        run_session(session, inputs, output_names)
                        run = next(iter(read_profile(session)), None)
                del session
            if signature == previous_signature:
                continue
            previous_signature = signature
            graph = build_engine_graph(model, (), measure_block_size(), self._source, run)
            if name == LOAD_PASS_NAME:
                yield EnginePass(name, graph, self._format_load_purpose(), "ONNX Runtime does it at every level.")
            else:
                yield EnginePass(name, graph, purpose)

    def _list_steps(self, optional_names: list[str]) -> list[str]:
        """Return the transformers that change the graph, and those of their rules that may."""
        nodes = self._source.nodes.values()
        has_subgraphs = any(node["category"] == "control" for node in nodes)
        ops = {node["op"] for node in nodes}
        return [
            name
            for name in pass_catalog.add_rules([name for name in optional_names if self._transformers.get(name)])
            if name in optional_names
            and (
                name not in pass_catalog.RULES
                or has_subgraphs
                or ops.intersection(pass_catalog.RULES[name].trigger_ops)
            )
        ]

    def _insert_disabled_passes(self, step_names: list[str]) -> list[str]:
        """The log omits a disabled pass, so its position comes from the catalog."""
        ranks = {name: index for index, name in enumerate(pass_catalog.PURPOSES)}
        names = list(step_names)
        for name in dict.fromkeys(self._config.disabled_passes):
            later_indices = (
                index for index, other in enumerate(names) if ranks.get(other, -1) > ranks.get(name, len(ranks))
            )
            names.insert(next(later_indices, len(names)), name)
        return names

    def _make_step_config(self, directory: Path, disabled_names: set[str]) -> SessionConfig:
        return replace(
            self._config,
            disabled_passes=(*self._config.disabled_passes, *disabled_names),
            saved_path=directory / "step.onnx",
            profile_prefix=directory / "profile",
            is_auxiliary=True,
            packs_weights=False,
            reuses_memory=False,
        )

    def _format_load_purpose(self) -> str:
        """The passes that cannot be disabled are part of every step, and so first appear in this one."""
        required = pass_catalog.REQUIRED_PASSES
        return " ".join(
            [_LOAD_PURPOSE, *(f"{name}: {required[name]}" for name in required if self._transformers.get(name))]
        )


def _compute_signature(graph: onnx.GraphProto) -> frozenset[object]:
    """Node names and order are left out, since they differ between sessions."""
    return frozenset(
        (
            protos.get_op_title(node),
            tuple(node.input),
            tuple(node.output),
            tuple(protos.format_attributes(node).items()),
            tuple(map(_compute_signature, protos.list_subgraphs(node))),
        )
        for node in graph.node
    )
