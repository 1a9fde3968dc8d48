"""Released names keep working. A name leaves the snapshot only with an upgrade step in the changelog."""

import json

from release.released_names import SNAPSHOT_PATH, collect_released_names


def test_no_released_name_is_missing():
    actual = collect_released_names()
    snapshot = json.loads(SNAPSHOT_PATH.read_text("utf-8"))
    missing = {kind: sorted(set(names) - set(actual[kind])) for kind, names in snapshot.items()}
    assert all(snapshot.values())
    assert missing == {kind: [] for kind in snapshot}
