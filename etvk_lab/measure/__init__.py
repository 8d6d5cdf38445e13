"""Profiles, checks, sweeps and their plots."""
