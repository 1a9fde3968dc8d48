"""Qt widgets. They render the view-models' state and forward mouse and keyboard input to them."""
