"""OpenCL C templates."""
