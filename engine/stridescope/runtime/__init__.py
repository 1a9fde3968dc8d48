"""Running a plan: devices, memory, launches, inputs and timing."""
