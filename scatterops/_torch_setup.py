"""What torch must know of scatterops before its first call: to load, script or export something that uses it."""

from __future__ import annotations

import torch

from ._frameworks import framework_named
from .graph import Graph
from .groups import Groups

framework_named("torch")
torch.serialization.add_safe_globals([Groups, Graph])
