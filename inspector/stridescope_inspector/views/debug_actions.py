"""The Debug menu."""

from collections.abc import Callable
from functools import partial

from stridescope_inspector.views.command import MenuCommand
from stridescope_inspector.views.file_dialogs import KERNEL_FILTER, OVERRIDES_FILTER
from stridescope_inspector.views.window_context import WindowContext


def build_debug_menus(window: WindowContext) -> dict[str, list[MenuCommand | None]]:
    debugger, experiments, values = window.debugger, window.experiments, window.values

    def is_ready() -> bool:
        return debugger.is_ready

    def can_step() -> bool:
        return debugger.can_step

    def can_step_to_selection() -> bool:
        return debugger.can_step and bool(debugger.plan_node_id)

    def require_condition(condition: Callable[[], object]) -> Callable[[], bool]:
        return lambda: debugger.is_ready and bool(condition())

    def with_checks_tab(handler: Callable[..., None]) -> Callable[..., None]:
        def run_check(*arguments: str) -> None:
            window.show_tab("Checks")
            handler(*arguments)

        return run_check

    def create_open_handler(title: str, filters: str, on_selected: Callable[[str], None]) -> Callable[[], None]:
        def read_file(path: str) -> None:
            window.inspection.extra_inputs.add(path)
            on_selected(path)

        return partial(window.dialogs.show_open_dialog, title, filters, read_file)

    def create_save_handler(
        title: str, filters: str, get_default_name: Callable[[], object], on_selected: Callable[[str], object]
    ) -> Callable[[], None]:
        return lambda: window.dialogs.show_save_dialog(title, filters, str(get_default_name()), on_selected)

    def save_source(path: str) -> None:
        experiments.save_source(path, window.tabs["Kernel"].editor.toPlainText())

    def get_node_id() -> str:
        return debugger.plan_node_id or ""

    def has_source() -> bool:
        return "Kernel" in window.tabs and window.tabs["Kernel"].edited_node_id is not None

    def has_kernel_edit() -> bool:
        node_id = get_node_id()
        return node_id in experiments.editor_sources or node_id in dict(experiments.current_edits.kernels)

    is_halted = require_condition(lambda: debugger.execution_state)
    has_selection = require_condition(get_node_id)
    verify_against_file = create_open_handler(
        "Open expected outputs", "Arrays (*.npz *.npy)", with_checks_tab(debugger.run_verification)
    )
    save_reduced_model = create_save_handler(
        "Save reduced model",
        "ONNX (*.onnx);;OpenVINO IR (*.xml)",
        lambda: "small",
        with_checks_tab(debugger.run_reduction),
    )
    save_tensor = create_save_handler(
        "Save tensor", "Arrays (*.npy)", lambda: window.selection.selected_id, values.save_tensor
    )
    save_overrides = create_save_handler(
        "Save overrides", OVERRIDES_FILTER, lambda: "overrides", experiments.save_overrides
    )
    return {
        "&Debug": [
            MenuCommand("step", "Step", "F10", debugger.step_forward, can_step),
            MenuCommand("step-back", "Step back", "Shift+F10", debugger.step_back, is_halted),
            MenuCommand("continue", "Continue", "F11", debugger.resume_execution, can_step),
            MenuCommand("run to", "Run to selected node", "Ctrl+F10", debugger.run_to_selection, can_step_to_selection),
            MenuCommand("restart", "Restart", "Shift+F11", debugger.restart_execution, is_halted),
            None,
            MenuCommand(
                "breakpoint",
                "Breakpoint",
                "F9",
                debugger.toggle_breakpoint,
                can_step_to_selection,
                lambda: get_node_id() in debugger.breakpoints,
            ),
            MenuCommand(
                "clear breakpoints",
                "Clear all breakpoints",
                "Ctrl+Shift+F9",
                debugger.clear_breakpoints,
                require_condition(lambda: debugger.breakpoints),
            ),
            MenuCommand(
                "not finite",
                "Break on NaN or infinity",
                "Shift+F9",
                debugger.toggle_break_on_non_finite,
                None,
                lambda: debugger.breaks_on_non_finite,
            ),
            None,
            MenuCommand("verify", "Verify", "F12", with_checks_tab(debugger.run_verification), is_ready),
            MenuCommand("expected", "Verify against…", "Shift+F12", verify_against_file, is_ready),
            MenuCommand("check memory", "Check memory", "Ctrl+M", with_checks_tab(debugger.check_memory), can_step),
            MenuCommand("blame", "Blame", "Ctrl+Shift+B", with_checks_tab(debugger.run_blame), is_ready),
            MenuCommand("reduce", "Reduce…", "Ctrl+Shift+M", save_reduced_model, is_ready),
            None,
            MenuCommand(
                "difference", "Show difference from reference", "Ctrl+D", window.show_difference, has_selection
            ),
            MenuCommand(
                "save value",
                "Save tensor…",
                "Ctrl+Shift+N",
                save_tensor,
                lambda: values.tensor_slice is not None and not window.inspection.requests.is_busy,
            ),
        ],
        "&Debug/What if": [
            MenuCommand(
                "undo", "Undo", "Ctrl+Z", experiments.undo_change, require_condition(lambda: experiments.undo_stack)
            ),
            MenuCommand(
                "redo",
                "Redo",
                "Ctrl+Shift+Z",
                experiments.redo_change,
                require_condition(lambda: experiments.redo_stack),
            ),
            MenuCommand(
                "load overrides",
                "Load…",
                "Ctrl+Shift+O",
                create_open_handler("Load overrides", OVERRIDES_FILTER, experiments.load_overrides),
                is_ready,
            ),
            MenuCommand(
                "save overrides",
                "Save…",
                "Ctrl+Shift+S",
                save_overrides,
                lambda: bool(experiments.savable_overrides) and not window.inspection.requests.is_busy,
            ),
        ],
        "&Debug/Kernel": [
            MenuCommand(
                "rebuild",
                "Rebuild",
                "Ctrl+Return",
                lambda: experiments.rebuild_kernel(get_node_id()),
                require_condition(lambda: get_node_id() in experiments.editor_sources),
            ),
            MenuCommand(
                "revert",
                "Revert",
                "Ctrl+U",
                lambda: experiments.revert_kernel(get_node_id()),
                require_condition(has_kernel_edit),
            ),
            MenuCommand(
                "save source",
                "Save source…",
                "Ctrl+Shift+K",
                create_save_handler("Save kernel source", KERNEL_FILTER, get_node_id, save_source),
                require_condition(has_source),
            ),
        ],
    }
