"""One compiled model with its inputs, and its conversion to the records of `stridescope.document`."""
