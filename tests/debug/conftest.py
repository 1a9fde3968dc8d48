from inspector.conftest import command, launch

__all__ = ["command", "launch"]
