"""The layout report as a networkx graph."""

from typing import TYPE_CHECKING, Any

from stridescope.reports.layout import get_input_ports

if TYPE_CHECKING:
    import networkx as nx


def to_networkx(report: dict[str, Any]) -> "nx.MultiDiGraph[str]":
    """Convert a layout report to a networkx graph.

    Args:
        report: The result of `Recording.report` or `Model.report`.

    Returns:
        A graph whose nodes have the report's fields. An edge's key is the consumer's input index, and its `port` is
        the producer's output index.
    """
    import networkx as nx  # Importing it takes longer than writing most reports.

    graph: nx.MultiDiGraph[str] = nx.MultiDiGraph(name=report["model"]["name"], summary=report["summary"])
    graph.add_nodes_from((node["id"], node) for node in report["nodes"])
    for node in report["nodes"]:
        for input_index, (producer, port) in enumerate(get_input_ports(node)):
            if producer in graph:
                graph.add_edge(producer, node["id"], input_index, port=port)
    return graph
