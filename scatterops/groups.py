"""An index that is checked and sorted once."""

from __future__ import annotations

from typing import Any

from . import _storage
from ._checks import accept_index, size_from
from ._frameworks import framework_of
from ._frameworks.compiling import traceable
from ._primitives.backend import Array, Backend, Grouping
from ._primitives.folding import CHECKED, OFFSETS
from ._primitives.indices import COPY_INDEX, COPY_OFFSETS, DIFFERENCES


def _accept_vector(array: Array, name: str) -> tuple[Array, Backend]:
    array, framework = accept_index(array, name)
    if len(array.shape) != 1:
        raise ValueError(f"{name} must have one axis to make a Groups, but has shape {tuple(array.shape)}")
    return array, framework.backend(array)


class Groups:
    """A 1-D index, checked and sorted once. It stands in for `index` or `indptr` in every function.

    It is immutable and owns its data. Without `dim_size`, there are as many groups as the largest entry needs.

    >>> groups = Groups(np.array([2, 0, 2]))
    >>> groups.dim_size, groups.counts
    (3, array([1, 0, 2]))
    >>> scatter_sum(np.array([1.0, 2.0, 3.0]), groups)
    array([2., 0., 4.])
    """

    _index: Array  # None if it was made from offsets
    _indptr: Array
    _order: Array  # None if the index is known to ascend
    _size: int
    _end: int | None = None  # the last offset, where reading it meant no wait

    def __init__(self, index: Any, dim_size: Any = None) -> None:
        index, backend = _accept_vector(index, "index")
        self._size = backend.size_for(index) if dim_size is None else size_from(dim_size, backend, "dim_size")
        with backend.lasting():
            (self._index,) = backend.call(COPY_INDEX, (index,), (self._size, backend.position_format(self._size)))
            self._indptr, self._order, _ = backend.sort(self._index, self._size)

    @classmethod
    def from_indptr(cls, indptr: Any) -> Groups:
        """The groups `indptr[g]:indptr[g + 1]`. Rows outside them belong to none.

        >>> Groups.from_indptr(np.array([0, 2, 2, 3])).counts
        array([2, 0, 1])
        """
        indptr, backend = _accept_vector(indptr, "indptr")
        with backend.lasting():
            (copy,) = backend.call(COPY_OFFSETS, (indptr,), (backend.wide_position,))
        end = backend.length_for(copy) if backend.reads_at_once(copy) else None
        return cls._of(None, copy, None, max(indptr.shape[0] - 1, 0), end)

    @classmethod
    def _of(cls, index: Array, indptr: Array, order: Array, size: int, end: int | None = None) -> Groups:
        groups = object.__new__(cls)
        groups._index, groups._indptr, groups._order, groups._size, groups._end = index, indptr, order, size, end
        return groups

    @property
    def dim_size(self) -> int:
        """The number of groups."""
        return self._size

    @property
    def counts(self) -> Any:
        """A new array of the size of each group."""
        indptr = traceable(self._indptr)
        backend = framework_of(indptr).backend(indptr)
        return backend.call(DIFFERENCES, (indptr,), (self._size, backend.wide_position))[0]

    @property
    def device(self) -> Any:
        """The device, as the index's library names it."""
        return framework_of(self._indptr).device_of(self._indptr)

    def to(self, device: Any) -> Groups:
        """The same groups on another device.

        >>> Groups(np.array([0, 1])).to("cpu").device
        'cpu'
        """
        framework = framework_of(self._indptr)
        with framework.lasting():
            index, indptr, order = (None if part is None else framework.move(part, device) for part in self._arrays())
        return Groups._of(index, indptr, order, self._size, self._end)

    def _arrays(self) -> tuple[Array, Array, Array]:
        return self._index, self._indptr, self._order

    def _grouping(self, dim: int) -> Grouping:
        """Offsets are checked again in each call, against the length of its `src`."""
        return Grouping(
            self._index, self._indptr, self._order, OFFSETS if self._index is None else CHECKED, dim, self._size
        )

    def _length(self, backend: Backend) -> Any:
        """How many rows the offsets cover."""
        return backend.length_for(self._indptr) if self._end is None else self._end

    def __repr__(self) -> str:
        return f"Groups(dim_size={self._size}, device={self.device})"

    def __deepcopy__(self, memo: Any) -> Groups:
        return self

    def __getstate__(self) -> dict[str, Any]:
        kind, array = ("indptr", self._indptr) if self._index is None else ("index", self._index)
        return _storage.dump(kind, [array], [self._size])

    def __setstate__(self, state: dict[str, Any]) -> None:
        kind, array, sizes = _storage.load(state)
        vars(self).update(vars(Groups(array, *sizes) if kind == "index" else Groups.from_indptr(array)))
