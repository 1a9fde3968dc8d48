"""The request handlers of the engine's worker process."""
