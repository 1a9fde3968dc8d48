"""Inspecting and debugging a model on another engine, through the interface of `backends/engine.py`."""
