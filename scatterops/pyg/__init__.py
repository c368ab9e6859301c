"""Runs unmodified PyTorch Geometric models on scatterops' kernels."""

from ._models import accelerate, report
from ._routing import disable, enable

__all__ = ["accelerate", "disable", "enable", "report"]
