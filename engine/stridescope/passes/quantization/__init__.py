"""The passes that keep quantized tensors in 8 bits or fewer, and compute on them directly."""
