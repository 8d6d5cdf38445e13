"""Profiles, checks and memory reports, as data. `display` draws them."""
