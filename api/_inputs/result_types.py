"""The return annotation of an effect, which a result that a person enters must fit."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, get_type_hints

from foldline._inputs.answer_schemas import converted, json_schema
from foldline._inputs.schema_errors import schema_error
from foldline.kernel.errors import InvalidArgument
from foldline.kernel.values import Stored, freeze


class ResultType:
    """The annotation is read at the first doubt, so that it costs a usual call nothing."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @cached_property
    def _hint(self) -> Any:
        with suppress(NameError, TypeError):  # it names a class that is imported only for type checking
            return get_type_hints(self._function, include_extras=True).get("return")
        return None

    @cached_property
    def schema(self) -> Stored:
        """None if there is no annotation, if it says None or Any, or if JSON cannot describe it."""
        if self._hint in (None, type(None), Any):
            return None
        with suppress(InvalidArgument, NameError):
            return freeze(json_schema(self._hint))
        return None

    def problem(self, result: Stored) -> str | None:
        return None if self.schema is None else schema_error(self.schema, result)

    def restore(self, result: Any) -> Any:
        """A result that was entered as JSON, as an instance of the annotation. A dict loses no key."""
        if self.schema is not None:
            with suppress(ValueError):
                typed = converted(self._hint, result)
                return result | typed if type(result) is type(typed) is dict else typed
        return result
