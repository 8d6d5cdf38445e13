"""Binds a plan to device memory, records it once, and replays it."""
