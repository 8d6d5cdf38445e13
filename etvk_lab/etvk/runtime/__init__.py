"""Runs a `.pte` on ExecuTorch's runtime, and reads what that records."""
