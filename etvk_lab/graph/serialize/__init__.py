"""A graph as data, as an `.etvk` file and as Python code."""
