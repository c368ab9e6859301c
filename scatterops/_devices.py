"""Waiting for the GPUs."""

from __future__ import annotations

import sys


def synchronize() -> None:
    """Waits for each GPU that scatterops has used, and raises the error of any bad index that a kernel met.

    >>> synchronize()
    """
    driver = sys.modules.get("scatterops._kernels.cuda.driver")
    for gpu in list(driver.used.values()) if driver else ():
        gpu.synchronize()
