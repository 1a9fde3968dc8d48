"""The debugger. It reads the buffers of the unmodified plan, so inspecting a value never changes how it is computed."""
