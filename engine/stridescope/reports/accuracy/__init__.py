"""The presentation of an accuracy analysis, shared by the terminal, the reports and the window."""
