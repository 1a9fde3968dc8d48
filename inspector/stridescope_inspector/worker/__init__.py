"""Worker processes, which isolate the window and the command line from slow work and driver crashes."""
