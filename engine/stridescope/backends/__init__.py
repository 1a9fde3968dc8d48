"""Other inference engines: one package per engine, listed in `registry`.

An engine's `runner` module runs a model in it, and its `profile` module reads the files that it saves. Both are
imported on first use, so importing the registry loads neither numpy nor an engine.
"""
