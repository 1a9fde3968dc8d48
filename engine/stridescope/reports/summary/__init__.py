"""The summary of a model: its costs by op, block and dtype, its memory, and its findings by cause."""
