"""The Workbench: a graph editor that measures as it goes."""

from .widget import Workbench

__all__ = ["Workbench"]
