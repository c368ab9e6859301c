"""Derivatives of the primitives, as formulas over the primitives, so that higher orders come free.

torch and JAX share them. Each rule is built from a call's arrays and outputs, less those that `forget` drops.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..grouped import GATHER, QUANTILE, REDUCE, SOFTMAX
from ..passing import EDGE_DOT, PROPAGATE
from .grouped import GatherRule, QuantileRule, ReduceRule, SoftmaxRule
from .passing import EdgeDotRule, PropagateRule
from .rule import MOST_OPERANDS, Calculus, Rule

__all__ = ["MOST_OPERANDS", "Calculus", "Rule", "rule_for"]

_RULES: dict[str, type[Rule]] = {
    REDUCE.name: ReduceRule,
    GATHER.name: GatherRule,
    SOFTMAX.name: SoftmaxRule,
    QUANTILE.name: QuantileRule,
    PROPAGATE.name: PropagateRule,
    EDGE_DOT.name: EdgeDotRule,
}


def rule_for(name: str, options: Sequence[Any]) -> type[Rule] | None:
    """None for a primitive whose outputs are constants."""
    return None if name == REDUCE.name and options[3] == "count" else _RULES.get(name)
