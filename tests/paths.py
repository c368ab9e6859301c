"""For tests that hold one of the CPU's paths against another."""

import numpy as np


def numbers(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def bits_of(arrays):
    return [array.tobytes() for array in arrays]


def calls_to(monkeypatch, module, name):
    """A list that gains the positional arguments of each call. The function still runs."""
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *call, **named: calls.append(call) or function(*call, **named))
    return calls
