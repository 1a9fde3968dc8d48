"""The OpenCL runtime. No other package imports pyopencl."""
