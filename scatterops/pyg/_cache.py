"""Keeps what was derived from an `edge_index`, for as long as it cannot be stale.

A write through NumPy or `.data` changes neither a tensor's identity nor its version. So on the CPU an entry is
checked against a private copy. On CUDA that would wait for the device, so an entry lasts one forward pass.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._frameworks.torch import internals
from .._frameworks.torch.tensors import KERNELS

MOST_ENTRIES = 32  # A heterogeneous graph has one for each edge type.


class Derived:
    """The results that depend on one `edge_index` alone."""

    def __init__(self) -> None:
        self.results: dict[Hashable, Any] = {}

    def get[T](self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self.results:
            with KERNELS.lasting():  # What inference mode makes could not be used in training.
                self.results[key] = build()
        return self.results[key]


class Unkept(Derived):
    def get[T](self, key: Hashable, build: Callable[[], T]) -> T:
        return build()


class _Entry(NamedTuple):
    owner: weakref.ref[Tensor]  # Its callback drops the entry when the tensor dies.
    witness: Any
    derived: Derived


class _Store:
    """The most recently used entries, by the identity of their tensor."""

    def __init__(self) -> None:
        self.entries: dict[int, _Entry] = {}

    def witness(self, edge_index: Tensor) -> Any:
        raise NotImplementedError

    def matches(self, witness: Any, edge_index: Tensor) -> bool:
        raise NotImplementedError

    def find(self, edge_index: Tensor) -> Derived:
        key = id(edge_index)
        entry = self.entries.pop(key, None)
        if entry is None or entry.owner() is not edge_index or not self.matches(entry.witness, edge_index):
            store = weakref.ref(self)

            def forget(_: object) -> None:
                if (alive := store()) is not None:
                    alive.entries.pop(key, None)

            entry = _Entry(weakref.ref(edge_index, forget), self.witness(edge_index), Derived())
        self.entries[key] = entry
        for oldest in list(self.entries)[:-MOST_ENTRIES]:
            self.entries.pop(oldest, None)
        return entry.derived


class _ByContents(_Store):
    def witness(self, edge_index: Tensor) -> Tensor:
        return edge_index.clone()

    def matches(self, witness: Tensor, edge_index: Tensor) -> bool:
        return torch.equal(witness, edge_index)


class _ByVersion(_Store):
    def witness(self, edge_index: Tensor) -> tuple[Any, ...]:
        return edge_index._version, edge_index.data_ptr(), edge_index.shape, edge_index.stride()

    def matches(self, witness: tuple[Any, ...], edge_index: Tensor) -> bool:
        return witness == self.witness(edge_index)


class _Thread(threading.local):
    current_pass: _ByVersion | None = None


_thread = _Thread()
_shared: weakref.WeakValueDictionary[str, _ByContents] = weakref.WeakValueDictionary()


def set_in_pass(is_in_pass: bool) -> None:
    _thread.current_pass = _ByVersion() if is_in_pass else None


def is_eager() -> bool:
    return not (torch.compiler.is_compiling() or internals.is_transforming())


def can_compare(edge_index: Tensor) -> bool:
    return edge_index.is_cpu


class Cache:
    """A handle on the store that all accelerated layers share. The store dies with the last handle."""

    def __init__(self) -> None:
        self.by_contents = _shared.setdefault("store", _ByContents())

    def find(self, edge_index: Tensor) -> Derived:
        if not is_eager() or not internals.is_plain(edge_index):
            return Unkept()
        if can_compare(edge_index):
            return self.by_contents.find(edge_index)
        if _thread.current_pass is None or edge_index.is_inference():  # An inference tensor has no version.
            return Unkept()
        return _thread.current_pass.find(edge_index)
