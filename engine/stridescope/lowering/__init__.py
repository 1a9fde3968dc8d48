"""Lowers a model's ops to primitives: the emitter, and the tensor operations that the importers share."""
