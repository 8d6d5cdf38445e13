"""Graphs from PyTorch modules and from files."""
