"""Tools for work on the project. They are not installed."""
