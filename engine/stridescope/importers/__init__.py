"""Importers, which read a model file into a graph of that format's ops."""

from stridescope.importers.registry import ModelSource, find_format, iterate_model_files, load_graph

__all__ = ["ModelSource", "find_format", "iterate_model_files", "load_graph"]
