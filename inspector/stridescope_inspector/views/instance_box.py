"""A drop-down list of the instances of every repeated block."""

from PySide6.QtWidgets import QComboBox

from stridescope.reports.formatting import escape_control_characters
from stridescope_inspector.graph_layout.records import Group
from stridescope_inspector.models.explorer import GraphExplorer


class InstanceBox(QComboBox):
    def __init__(self, explorer: GraphExplorer) -> None:
        super().__init__(maxVisibleItems=32)
        self.setAccessibleName("Block instance")
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.setMinimumContentsLength(18)
        self.hide()
        self._explorer = explorer
        self._tree: tuple[Group, ...] = ()
        self.activated.connect(self._open_instance)
        explorer.primary.changed.connect(self._update_items)
        explorer.primary.camera_moved.connect(self._update_current_item)

    def _open_instance(self, row: int) -> None:
        if row:
            self._explorer.open_group(self._explorer.primary, self.itemData(row))

    def _update_items(self) -> None:
        scene = self._explorer.primary.scene
        if (tree := scene.tree if scene else ()) is not self._tree:
            self._tree = tree
            self.clear()
            self.addItem("Open instance…")
            for index, group in enumerate(tree):
                if group.kind == "instance":
                    text = f"{group.label}{' ≠' if group.note else ''} · {tree[group.parent].label}"
                    self.addItem(escape_control_characters(text), index)
            self.view().setMinimumWidth(self.view().sizeHintForColumn(0) + 24)
            self.setVisible(self.count() > 1)
        self._update_current_item()

    def _update_current_item(self) -> None:
        index = self._explorer.find_open_instance()
        self.setCurrentIndex(0 if index is None else self.findData(index))
