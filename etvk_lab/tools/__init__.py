"""Functions built on programs: sweep, explain and generate."""
