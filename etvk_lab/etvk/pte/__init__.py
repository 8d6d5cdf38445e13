"""Writes a graph as a `.pte`, and says what ET-VK will make of such a file."""
