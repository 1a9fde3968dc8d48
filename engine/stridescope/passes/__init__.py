"""The optimization passes. Each is a pure function from a graph to a new graph and its decisions."""
