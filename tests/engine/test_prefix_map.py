"""The mappings that the bindings of consecutive segments share."""

from stridescope.runtime.prefix_map import PrefixMap


def test_extension_changes_neither_its_base_nor_a_sibling():
    base = PrefixMap.extend_mapping({"a": 1}, {"b": 2})
    first = PrefixMap.extend_mapping(base, {"a": 0, "c": 3})
    second = PrefixMap.extend_mapping(base, {"d": 4, "c": 5})
    assert list(base.items()) == [("a", 1), ("b", 2)] and "c" not in base
    assert list(first.items()) == [("a", 1), ("b", 2), ("c", 3)] and "d" not in first
    assert list(second.items()) == [("a", 1), ("b", 2), ("d", 4), ("c", 5)]
