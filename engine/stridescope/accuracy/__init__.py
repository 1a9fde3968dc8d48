"""Accuracy analysis: where a quantized or f16 model deviates from its float reference, why, and how to repair it."""
