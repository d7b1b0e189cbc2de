"""The fields of a request, which comes from a client that is not trusted."""

from typing import Any, TypeVar

from ..errors import UsageError

T = TypeVar("T")
Json = dict[str, Any]


def optional(request: Json, key: str, kind: type[T]) -> T | None:
    value = request.get(key)
    if kind is float and type(value) is int and abs(value) < 2**63:
        value = float(value)
    wrong = type(value) is not kind or (isinstance(value, int) and not 0 <= value < 2**64)
    if value is not None and (wrong or (isinstance(value, str) and "\0" in value)):
        raise UsageError(f'the request\'s "{key}" is not a valid {kind.__name__}')
    return value


def required(request: Json, key: str, kind: type[T]) -> T:
    if (value := optional(request, key, kind)) is None:
        raise UsageError(f'the request has no "{key}"')
    return value
