"""The attention ops and rotary embeddings of ONNX and of `com.microsoft`. Importing a module here registers its ops."""

from stridescope.importers.onnx.ops.attention import group_query, multi_head, rotary, standard  # noqa: F401
