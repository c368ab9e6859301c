"""The one helper of torch_scatter that other code imports."""

from torch import Tensor


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """A view of `src` in the shape of `other`. A 1-D `src` lies along `dim`, and any other along the leading axes."""
    before = (dim + other.dim() if dim < 0 else dim) if src.dim() == 1 else 0
    after = other.dim() - src.dim() - before
    return src.view([1] * before + list(src.shape) + [1] * after).expand_as(other)
