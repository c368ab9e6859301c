"""CUDA kernels. Imported when the first CUDA array arrives."""

import importlib.util

INSTALL = (
    "pip install 'numba-cuda[cu12]' (or 'numba-cuda[cu13]' for CUDA 13, or conda install -c conda-forge numba-cuda)"
)

if importlib.util.find_spec("numba_cuda") is None:
    raise ImportError(f"CUDA arrays need Numba-CUDA: {INSTALL}")
