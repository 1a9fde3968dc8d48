"""Generating OpenCL C for the primitives."""
