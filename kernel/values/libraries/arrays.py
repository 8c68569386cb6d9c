"""NumPy's arrays and scalars. Small ones are stored as plain numbers, which people can read."""

import sys
from typing import Any, Final

from foldline.kernel.values.form import Refused
from foldline.kernel.values.libraries import Converter, package_of

_READABLE_SIZE: Final = 64


def converter_for(cls: type) -> Converter | None:
    np = sys.modules["numpy"]
    if cls is np.ndarray:
        return _split, _build
    if issubclass(cls, np.generic) and package_of(cls) == "numpy":
        return lambda scalar: _split(np.asarray(scalar)), lambda parts: _build(parts)[()]
    return None


def _split(array: Any) -> dict[str, Any]:
    dtype = array.dtype
    if dtype.hasobject and dtype.kind not in "OT":
        raise Refused("a structured array that holds objects")
    if dtype.kind == "T" and dtype != sys.modules["numpy"].dtype("T"):
        raise Refused(f"an array of {dtype}")
    is_simple = dtype.kind == "U" or (dtype.kind in "biuf" and dtype.itemsize <= 8)
    as_list = dtype.hasobject or (is_simple and array.size <= _READABLE_SIZE)
    return {
        "dtype": "T" if dtype.kind == "T" else sys.modules["numpy"].lib.format.dtype_to_descr(dtype),
        "shape": list(array.shape),
        "data": array.ravel().tolist() if as_list else array.tobytes(),
    }


def _build(parts: dict[str, Any]) -> Any:
    np, data = sys.modules["numpy"], parts["data"]
    dtype = np.lib.format.descr_to_dtype(parts["dtype"])
    if type(data) is bytes:
        flat = np.frombuffer(data, dtype).copy()
    else:  # `array` would take lists among objects for another dimension
        flat = np.fromiter(data, dtype, len(data)) if dtype.kind == "O" else np.array(data, dtype)
    return flat.reshape(parts["shape"])
