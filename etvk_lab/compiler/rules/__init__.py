"""The built-in rewrite rules. `passes.py` puts them in order."""
