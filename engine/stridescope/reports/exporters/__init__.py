"""Text and data formats of a report."""
