"""The primitives, each with its shape rule and numpy reference."""
