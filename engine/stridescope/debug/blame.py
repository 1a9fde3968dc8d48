"""Bisection from a failed verification to the one edit, override, kernel or decision that causes it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

from stridescope.debug.fault_search import find_first_faulty
from stridescope.debug.records import BlameKind, BlameResult, Verification
from stridescope.debug.verify import Verifier
from stridescope.debug.what_if import list_alternative_kernels
from stridescope.errors import StridescopeError
from stridescope.messages import ProgressGenerator, ProgressMessage
from stridescope.options import Options
from stridescope.overrides import Override, merge_overrides
from stridescope.passes.pipeline import PASSES
from stridescope.session.session import Session

_MAX_PROMOTED_NODES = 32


class FaultBisector:
    def __init__(self, session: Session) -> None:
        self.session, self.trial_count = session, 0

    def find_fault(self) -> ProgressGenerator[BlameResult]:
        """Test the user's edits and overrides first, then the bad node's precision and kernel, then the passes."""
        options, run = self.session.options, self.session.prepare_run()
        verification = yield from Verifier(run.plan, run.inputs).verify_nodes(continue_on_failure=False)
        if verification["ok"]:
            return self._build_result("nothing", None, "Every node agrees with numpy, so there is nothing to blame.")
        if verification["first_bad_node"] is None:
            return self._build_result("unknown", None, verification["reason"])
        for strategy in (
            self._bisect_custom_kernels,
            self._bisect_overrides,
            self._try_f32,
            self._try_other_kernels,
            self._bisect_passes,
        ):
            if blame := (yield from strategy(options, verification)):
                return blame
            # An edited kernel is valid for one layout only, so later trials must drop it.
            options = replace(options, kernels=())
        reason = f"{verification['reason']} It persists with every other kernel, and with all optional passes disabled."
        return self._build_result("unknown", verification["first_bad_node"], reason)

    def _bisect_custom_kernels(
        self, options: Options, verification: Verification
    ) -> ProgressGenerator[BlameResult | None]:
        kernels = options.kernels
        index = yield from self._find_first_faulty(kernels, lambda count: replace(options, kernels=kernels[:count]))
        if index is None:
            return None
        node_id = kernels[index][0]
        reason = f"The model verifies with the generated kernel at {node_id} instead of the edited one."
        return self._build_result("edit", node_id, reason)

    def _bisect_overrides(self, options: Options, verification: Verification) -> ProgressGenerator[BlameResult | None]:
        overrides = options.overrides
        index = yield from self._find_first_faulty(
            overrides, lambda count: replace(options, overrides=overrides[:count])
        )
        if index is None:
            return None
        reason = f"The override '{overrides[index]}' causes the failure. {verification['reason']}"
        return self._build_result("override", overrides[index].node, reason)

    def _try_f32(self, options: Options, verification: Verification) -> ProgressGenerator[BlameResult | None]:
        """An overflowing value usually stays out of range for several nodes, so each of those is promoted in turn."""
        fixes: list[Override] = []
        latest: Verification | None = verification
        while latest and latest["cause"] == "overflow" and len(fixes) < _MAX_PROMOTED_NODES:
            if (override := Override(str(latest["first_bad_node"]), "f32")) in fixes:
                break
            fixes.append(override)
            latest = yield from self._verify_with(_add_overrides(options, *fixes))
        if not (fixes and latest and latest["ok"]):
            return None
        reason = f"{verification['reason']} It verifies with f32 at {', '.join(fix.node for fix in fixes)}."
        return self._build_result("precision", fixes[0].node, reason, fixes, "narrow-precision")

    def _try_other_kernels(self, options: Options, verification: Verification) -> ProgressGenerator[BlameResult | None]:
        if verification["cause"] not in ("kernel", "memory"):
            return None
        plan = self.session.prepare_run().plan
        node = plan.graph[str(verification["first_bad_node"])]
        for kernel in list_alternative_kernels(plan, node):
            fixes = [Override(node.id, "kernel", kernel)]
            trial = yield from self._verify_with(_add_overrides(options, *fixes))
            if trial and trial["first_bad_node"] != node.id:
                reason = f"{verification['reason']} With {kernel} in place of {node.kernel}, that node verifies."
                if not trial["ok"]:
                    reason += f" The next bad node is then {trial['first_bad_node']}."
                return self._build_result("kernel", node.id, reason, fixes, "select-kernels", node.kernel)
        return None

    def _bisect_passes(self, options: Options, verification: Verification) -> ProgressGenerator[BlameResult | None]:
        names = [
            graph_pass.name
            for graph_pass in PASSES
            if not graph_pass.required_reason and graph_pass.name not in options.disabled_passes
        ]

        def enable_first_passes(count: int) -> Options:
            return replace(options, disabled_passes=(*options.disabled_passes, *names[count:]))

        if (index := (yield from self._find_first_faulty(names, enable_first_passes))) is None:
            return None
        name, faulty_options = names[index], enable_first_passes(index + 1)
        stages = self.session.clone_with_options(faulty_options).prepare_run().plan.stages
        applied_decisions = {
            applied.node: applied
            for stage in stages
            if stage.name == name
            for applied in stage.decisions
            if applied.verdict != "no"
        }
        skips = [Override(node, "skip", name) for node in applied_decisions]
        index = yield from self._find_first_faulty(skips, lambda count: _add_overrides(faulty_options, *skips[count:]))
        if index is None:
            reason = f"The pass {name} causes the failure, even with all of its decisions reverted."
            return self._build_result("pass", verification["first_bad_node"], reason, stage=name)
        decision = applied_decisions[skips[index].node]
        is_fixed = yield from self._is_correct_with(_add_overrides(options, skips[index]))
        reason = f"{name} decided by {decision.rule} at {decision.node}: {decision.reason} "
        if is_fixed:
            reason += "With that one decision reverted, the model verifies."
        else:
            reason += "That is the first faulty decision, but reverting it alone does not fix the model."
        fixes = [skips[index]] if is_fixed else []
        return self._build_result("decision", decision.node, reason, fixes, name, decision.rule)

    def _find_first_faulty(
        self, suspects: Sequence[object], get_prefix_options: Callable[[int], Options]
    ) -> ProgressGenerator[int | None]:
        """`get_prefix_options(count)` applies the first `count` suspects."""
        return find_first_faulty(len(suspects), lambda count: self._is_correct_with(get_prefix_options(count)))

    def _is_correct_with(self, options: Options) -> ProgressGenerator[bool]:
        verification = yield from self._verify_with(options)
        return bool(verification and verification["ok"])

    def _verify_with(self, options: Options) -> ProgressGenerator[Verification | None]:
        """Return None if the model fails to compile or run with `options`."""
        yield ProgressMessage("Recompiling")
        try:
            run = self.session.clone_with_options(options).prepare_run()
            self.trial_count += 1
            verifier = Verifier(run.plan, run.inputs, f"Trial {self.trial_count}")
            return (yield from verifier.verify_nodes(continue_on_failure=False))
        except StridescopeError:
            return None

    def _build_result(
        self,
        kind: BlameKind,
        node: str | None,
        reason: str,
        fixes: Sequence[Override] = (),
        stage: str | None = None,
        rule: str | None = None,
    ) -> BlameResult:
        rows = [asdict(fix) for fix in fixes]
        return BlameResult(
            kind=kind, node=node, stage=stage, rule=rule, reason=reason, mend=rows, trials=self.trial_count
        )


def _add_overrides(options: Options, *overrides: Override) -> Options:
    return replace(options, overrides=merge_overrides(options.overrides, *overrides))
