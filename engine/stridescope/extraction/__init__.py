"""Writing a part of a model as a model file of its own, with the original ops and weights."""
