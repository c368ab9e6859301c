"""Refuses a torch that is too old, before anything fails on a name that it lacks."""

import torch

if torch.__version__ < "2.11.0.dev":
    raise ImportError(f"scatterops needs torch 2.11 or later for tensors, but this is {torch.__version__}")
