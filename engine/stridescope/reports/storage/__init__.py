"""Reading and writing captures and JSON reports."""
