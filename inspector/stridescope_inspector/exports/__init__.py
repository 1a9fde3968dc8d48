"""Exports that draw the graph. They use the window's view-models, but need neither Qt nor a display."""
