"""Positions of cards, frames and edges. Computed in a separate process, from the graph's topology alone."""
