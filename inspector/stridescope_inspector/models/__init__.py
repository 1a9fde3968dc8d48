"""View-models: the window's state and behavior, independent of Qt."""
