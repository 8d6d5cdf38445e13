"""Ops that a user defines in one cell: a PyTorch function, and GLSL that should equal it."""

from .magic import install_if_interactive
from .op import CustomOp, custom_op

__all__ = ["CustomOp", "custom_op"]

install_if_interactive()
