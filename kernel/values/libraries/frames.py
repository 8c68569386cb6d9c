"""pandas' frames, series, indexes and scalars, in terms of NumPy's arrays."""

import sys
from typing import Any

from foldline.kernel.values.form import Refused
from foldline.kernel.values.libraries import Converter, package_of


def converter_for(cls: type) -> Converter | None:
    pd = sys.modules["pandas"]
    if package_of(cls) != "pandas":
        return None
    converters: dict[type, Converter] = {
        pd.DataFrame: (_split_frame, _build_frame),
        pd.Series: (_split_series, _build_series),
        pd.RangeIndex: (
            lambda index: [range(index.start, index.stop, index.step), index.name],
            lambda parts: pd.RangeIndex(parts[0], name=parts[1]),
        ),
        pd.MultiIndex: (
            lambda index: [list(index.levels), list(index.codes), list(index.names)],
            lambda parts: pd.MultiIndex(parts[0], parts[1], names=parts[2]),
        ),
        pd.Index: (_split_index, _build_index),
        pd.api.extensions.ExtensionArray: (_split_column, _build_column),
        pd.Timestamp: (_split_timestamp, _build_timestamp),
        pd.Timedelta: (lambda span: span.asm8, pd.Timedelta),
        pd.Period: (lambda p: [p.ordinal, p.freqstr], lambda p: pd.Period(ordinal=p[0], freq=p[1])),
        pd.Interval: (lambda span: [span.left, span.right, span.closed], lambda parts: pd.Interval(*parts)),
        type(pd.NaT): (lambda _: None, lambda _: pd.NaT),
        type(pd.NA): (lambda _: None, lambda _: pd.NA),
    }
    return next((converters[owner] for owner in cls.__mro__ if owner in converters), None)


def _split_timestamp(moment: Any) -> dict[str, Any]:
    return {"text": moment.isoformat(), "utc": moment.asm8, "zone": moment.tzinfo}


def _build_timestamp(parts: dict[str, Any]) -> Any:
    moment = sys.modules["pandas"].Timestamp(parts["utc"])
    return moment if parts["zone"] is None else moment.tz_localize("UTC").tz_convert(parts["zone"])


def _split_column(column: Any) -> dict[str, Any]:
    """For the values of a series, an index or an extension array."""
    pd, dtype = sys.modules["pandas"], column.dtype
    if isinstance(dtype, sys.modules["numpy"].dtype):
        return {"array": column.to_numpy()}
    values = getattr(column, "array", column)
    if isinstance(dtype, pd.CategoricalDtype):
        return {"codes": values.codes, "categories": dtype.categories, "ordered": dtype.ordered}
    if isinstance(dtype, pd.DatetimeTZDtype):
        return {"utc": values.tz_convert(None).to_numpy(), "zone": dtype.tz}
    try:
        is_named = pd.api.types.pandas_dtype(str(dtype)) == dtype
    except TypeError:
        is_named = False
    if not is_named and not isinstance(dtype, pd.StringDtype):
        raise Refused(f"a pandas column of {dtype}")
    return {"dtype": str(dtype), "items": values.tolist()}


def _build_column(parts: dict[str, Any]) -> Any:
    pd = sys.modules["pandas"]
    if "codes" in parts:
        return pd.Categorical.from_codes(parts["codes"], parts["categories"], parts["ordered"])
    if "utc" in parts:
        return pd.array(parts["utc"]).tz_localize("UTC").tz_convert(parts["zone"])
    if "items" in parts:
        return pd.array(parts["items"], parts["dtype"])
    return pd.array(parts["array"], parts["array"].dtype)


def _values(parts: dict[str, Any]) -> dict[str, Any]:
    """Arguments for a series or an index. Given no dtype, pandas would infer one for objects."""
    values = parts["array"] if "array" in parts else _build_column(parts)
    return {"data": values, "dtype": values.dtype}


def _split_index(index: Any) -> dict[str, Any]:
    pd = sys.modules["pandas"]
    step = index.freqstr if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) else None
    return {"name": index.name, "freq": step, **_split_column(index)}


def _build_index(parts: dict[str, Any]) -> Any:
    index = sys.modules["pandas"].Index(**_values(parts), name=parts["name"], tupleize_cols=False)
    if parts["freq"] is not None:
        try:
            index.freq = parts["freq"]
        except ValueError:  # its name does not say all, as for business days with holidays
            return index
    return index


def _split_series(series: Any) -> dict[str, Any]:
    return {"name": series.name, "index": series.index, "attrs": series.attrs, **_split_column(series)}


def _build_series(parts: dict[str, Any]) -> Any:
    series = sys.modules["pandas"].Series(**_values(parts), index=parts["index"], name=parts["name"])
    series.attrs = parts["attrs"]
    return series


def _split_frame(frame: Any) -> dict[str, Any]:
    data = [_split_column(column) for _, column in frame.items()]
    return {"columns": frame.columns, "index": frame.index, "attrs": frame.attrs, "data": data}


def _build_frame(parts: dict[str, Any]) -> Any:
    pd = sys.modules["pandas"]
    columns = {place: pd.Series(**_values(column)) for place, column in enumerate(parts["data"])}
    frame = pd.DataFrame(columns, index=pd.RangeIndex(len(parts["index"])))
    frame.columns, frame.index, frame.attrs = parts["columns"], parts["index"], parts["attrs"]
    return frame
