"""Detection of repeated blocks, such as transformer layers, from a graph's structure alone."""
