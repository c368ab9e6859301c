"""FP8 features."""

from __future__ import annotations

from typing import Any

from ._checks import check_format
from ._frameworks import accept
from ._kernels.formats import FP8_LARGEST
from ._primitives.quantizing import QUANTIZE


def quantize(x: Any, dtype: Any, *, per_row: bool = False) -> tuple[Any, Any]:
    """FP8 `codes` and a float32 `scale`, 0-D or one for each row, such that `x` is about `codes * scale`.

    `dtype` is float8_e4m3fn or float8_e5m2, by name or from any library. The largest finite magnitude maps onto
    the format's largest value. Infinities saturate and NaN stays NaN. The results are constants to autograd.

    >>> codes, scale = quantize(np.array([896.0, -7.0]), "float8_e4m3fn")
    >>> codes.astype(np.float32), float(scale)
    (array([448. ,  -3.5], dtype=float32), 2.0)
    """
    format = (dtype.__name__ if isinstance(dtype, type) else str(dtype)).removeprefix("torch.")
    if format not in FP8_LARGEST:
        raise TypeError(f"dtype must be {' or '.join(FP8_LARGEST)}, not {format}")
    x, framework, own_format = accept(x, "x")
    check_format(own_format, "quantize", "x")
    if per_row and not len(x.shape):
        raise ValueError("x must have at least one axis for per_row")
    codes, scale = framework.backend(x).call(QUANTIZE, (x,), (format, bool(per_row)))
    return codes, scale
