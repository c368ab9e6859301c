"""The rules of `derivatives` as one autograd function, for reverse and forward mode and every torch.func level."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._primitives.backend import Array
from ..._primitives.derivatives import MOST_OPERANDS, Rule, rule_for
from ..._primitives.primitive import Primitive, Spec
from ..gradient_plans import Recorded, replayed_gradients
from ..registry import framework_of
from . import internals
from .tensors import FORMATS

_LEADING = 3  # the arguments of `forward` before the arrays


def spec_of(tensor: Array) -> Spec | None:
    return None if tensor is None else Spec(tuple(tensor.shape), FORMATS[tensor.dtype])


def _rule(ctx: Any, saved: Sequence[Array], incoming: Sequence[Array]) -> Rule:
    lead = next(tensor for tensor in incoming if tensor is not None)
    return ctx.call.rule_on(framework_of(lead).backend(*incoming, *saved), saved)


class ScatterOps(internals.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, rule: type[Rule], options: Sequence[Any], run: Callable[..., Any], *arrays: Array) -> Any:
        outputs = run(arrays)
        ctx.call = Recorded(rule, list(map(spec_of, arrays[:MOST_OPERANDS])), options, len(arrays))
        kept_arrays, kept_outputs = list(arrays), list(outputs)
        rule.forget(kept_arrays, kept_outputs, options)
        ctx.save_for_forward(*kept_arrays, *kept_outputs)
        rule.forget_for_backward(kept_arrays, ctx.needs_input_grad[_LEADING:])
        ctx.save_for_backward(*kept_arrays, *kept_outputs)
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, gradient: Array, *_: Array) -> Any:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        needs, saved = ctx.needs_input_grad[_LEADING:], ctx.saved_tensors
        found = replayed_gradients(framework_of(gradient), ctx.call, gradient, saved, needs)
        found = found or _rule(ctx, saved, [gradient]).backward(gradient, needs)
        return (*[None] * _LEADING, *found, *[None] * (len(needs) - len(found)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Array) -> Any:
        with internals.forward_mode(True):  # Or jacfwd(jacfwd(f)) is silently wrong.
            saved = [None if tensor is None else internals.primal(tensor) for tensor in ctx.saved_tensors]
            tangent = _rule(ctx, saved, tangents[_LEADING:]).forward(tangents[_LEADING:])
        return (tangent, *[None] * (len(saved) - ctx.call.inputs - 1))


def differentiate(
    primitive: Primitive, tensors: Sequence[Array], options: Sequence[Any], compute: Callable[..., list[Array]]
) -> list[Array]:
    rule = rule_for(primitive.name, options)
    return compute(tensors) if rule is None else list(ScatterOps.apply(rule, options, compute, *tensors))


class Adopt(internals.SingleLevelFunction):
    """Gives `out` the history of a result that it joined. `copy_` would also pass a whole array of zeros back."""

    @staticmethod
    def forward(ctx: Any, out: Array, result: Array) -> Array:
        ctx.mark_dirty(out)
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Array) -> Any:
        is_traced = gradient is not None and torch.compiler.is_compiling()  # Compiled autograd cannot add a None.
        return torch.zeros_like(gradient) if is_traced else None, gradient


def needs_derivatives(arrays: Sequence[Array]) -> bool:
    tensors = [array for array in arrays if array is not None and (array.is_floating_point() or array.is_complex())]
    return any(
        (tensor.requires_grad and torch.is_grad_enabled()) or internals.has_tangent(tensor) for tensor in tensors
    )
