"""A program's types as schemas and checks: by Pydantic where they use it, and else by msgspec."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple, get_args

import msgspec

from triode.pipeline.errors import TriodeError
from triode.pipeline.tools import Schema, SchemaForm, in_form, schema_of

_PYDANTIC_PACKAGES = ("pydantic", "annotated_types")


class Mismatch(Exception):
    """A value does not fit its type."""


class Parameter(NamedTuple):
    name: str
    kind: Any
    default: Any  # `inspect.Parameter.empty` if it is required.


class Shape(ABC):
    """A type with named fields."""

    @abstractmethod
    def schema(self, form: SchemaForm) -> Schema: ...

    @abstractmethod
    def decode(self, json: str | bytes) -> Any:
        """Raises `Mismatch`. Like a tool's arguments, "5" may stand for 5."""

    @abstractmethod
    def fields_of(self, value: Any) -> dict[str, Any]:
        """For `shape_of_parameters`: a decoded value as keyword arguments."""


def shape_of(kind: Any) -> Shape:
    return _Pydantic(kind) if _uses_pydantic(kind) else _Msgspec(kind)


def shape_of_parameters(name: str, parameters: Sequence[Parameter]) -> Shape:
    empty = inspect.Parameter.empty
    if not any(_uses_pydantic(each.kind) or _uses_pydantic(each.default) for each in parameters):
        fields: Any = [each[:2] if each.default is empty else each for each in parameters]
        return _Msgspec(msgspec.defstruct(name, fields, kw_only=True, forbid_unknown_fields=True))
    import pydantic

    # Pydantic would ignore their bounds without a word.
    if any(isinstance(part, msgspec.Meta) for each in parameters for part in _parts(each.kind)):
        raise TriodeError(f"the tool {name} mixes msgspec.Meta with Pydantic; use Field for all")
    # A parameter may have a name that a model's field cannot, such as `json` or `_id`.
    aliased: dict[str, Any] = {
        f"field_{key}": (
            Annotated[kind, pydantic.Field(alias=key)],
            ... if default is empty else default,
        )
        for key, kind, default in parameters
    }
    config = pydantic.ConfigDict(extra="forbid", arbitrary_types_allowed=True)
    return _Pydantic(pydantic.create_model(name, __config__=config, **aliased))


def is_model(kind: object) -> bool:
    """Whether it is a `msgspec.Struct` or a Pydantic model."""
    return isinstance(kind, type) and (
        issubclass(kind, msgspec.Struct) or hasattr(kind, "model_validate")
    )


def as_json(value: object) -> str:
    def plain(unknown: Any) -> Any:
        is_pydantic = hasattr(unknown, "model_dump")
        return unknown.model_dump(mode="json", by_alias=True) if is_pydantic else str(unknown)

    return msgspec.json.encode(value, enc_hook=plain).decode()


class _Msgspec(Shape):
    def __init__(self, kind: Any) -> None:
        self._kind = kind

    def schema(self, form: SchemaForm) -> Schema:
        return schema_of(self._kind, form)

    def decode(self, json: str | bytes) -> Any:
        try:
            return msgspec.json.decode(json, type=self._kind, strict=False)
        except msgspec.DecodeError as error:
            raise Mismatch(str(error)) from None

    def fields_of(self, value: Any) -> dict[str, Any]:
        return msgspec.structs.asdict(value)


class _Pydantic(Shape):
    def __init__(self, kind: Any) -> None:
        import pydantic

        self._name = getattr(kind, "__name__", str(kind))
        try:
            self._adapter = pydantic.TypeAdapter[Any](kind)
            self._adapter.json_schema()
        except pydantic.PydanticUserError as error:
            cause = error.message.partition("\n")[0]
            raise TriodeError(f"{self._name} cannot be described as JSON: {cause}") from error

    def schema(self, form: SchemaForm) -> Schema:
        return in_form(self._adapter.json_schema(), self._name, form)

    def decode(self, json: str | bytes) -> Any:
        from pydantic import ValidationError

        try:
            return self._adapter.validate_json(json)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc'])) or '$'}: {e['msg']}" for e in error.errors())
            raise Mismatch("; ".join(faults)) from None

    def fields_of(self, value: Any) -> dict[str, Any]:
        return {key.removeprefix("field_"): field for key, field in value}


def _uses_pydantic(kind: object) -> bool:
    return any(
        hasattr(part, "__get_pydantic_core_schema__")
        or hasattr(part, "__pydantic_core_schema__")
        or type(part).__module__.startswith(_PYDANTIC_PACKAGES)
        for part in _parts(kind)
    )


def _parts(kind: object) -> Iterator[object]:
    yield kind
    for argument in get_args(kind):
        yield from _parts(argument)
