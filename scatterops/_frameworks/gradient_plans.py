"""Replays a whole backward pass: its rule, its views of the arrays and its launches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._kernels import replay
from .._primitives.backend import Array
from .._primitives.derivatives import Rule
from .._primitives.primitive import Spec
from .base import Framework
from .stand_ins import Recording


class Recorded(NamedTuple):
    """What is kept of a call, beside its arrays."""

    rule: type[Rule]
    specs: Sequence[Spec | None]
    options: Sequence[Any]
    inputs: int  # how many of the saved arrays. The rest are outputs.

    def rule_on(self, backend: Any, saved: Sequence[Array]) -> Rule:
        return self.rule(backend, self.specs, saved[: self.inputs], self.options, saved[self.inputs :])


def _plan(recording: Recording, call: Recorded, arrays: Sequence[Array], needs: Sequence[bool]) -> replay.Plan:
    def unknown(name: str, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(
            recording.script.unknown(f"{name}[{number}]", value) if type(value) is int else value
            for number, value in enumerate(values)
        )

    specs = [
        spec and spec._replace(shape=unknown(f"specs[{number}].shape", spec.shape))
        for number, spec in enumerate(call.specs)
    ]
    gradient, *saved = recording.stand_ins(arrays)
    rule = call._replace(specs=specs, options=unknown("options", call.options)).rule_on(recording, saved)
    recording.script.add(f"return {rule.backward(gradient, needs)}")
    return recording.script.function("device, arrays, numbers, specs, options", recording.planner.constants)


def replayed_gradients(
    framework: Framework, call: Recorded, gradient: Array, saved: Sequence[Array], needs: Sequence[bool]
) -> list[Array] | None:
    """None leaves the work to the caller."""
    rule, specs, options, _ = call
    arrays = (gradient, *saved)
    sketch = rule.only_calls_primitives(saved, options, needs) and framework.sketch(arrays, False)
    if not sketch or sketch[2]:  # That would be differentiated again.
        return None
    kind, numbers, _ = sketch
    for spec in specs:
        kind.append(spec and (len(spec.shape), spec.format))
    for option in options:
        kind.append(None if type(option) is int else option)
    plans = replay.plans_for(rule.backward, needs, *kind)
    device = framework.open(gradient, kind[0])
    if (gradients := plans.replay(device, arrays, numbers, specs, options)) is not None:
        return gradients
    plans.note_miss(lambda: _plan(Recording(framework, device, None), call, arrays, needs), arrays)
    return None
