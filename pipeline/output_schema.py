"""Checks a final answer against the JSON Schema that the caller asked for."""

import re
from typing import Any

import msgspec
from jsonschema import SchemaError
from jsonschema.exceptions import UnknownType, best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from triode.pipeline.errors import TriodeError
from triode.pipeline.json_text import check_depth, check_size

_FENCED = re.compile(r"\s*```(?:json)?\s*\n(.*)\n\s*```\s*", re.DOTALL)
# What the library raises for a schema that passes its check, such as a `$ref` to a number.
_UNUSABLE = (AttributeError, TypeError, ValueError, ArithmeticError, re.error, UnknownType)


class OutputSchema:
    """A JSON Schema that is known to be valid. The constructor raises `TriodeError` otherwise."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.schema = schema
        try:
            validator = validator_for(schema)
            validator.check_schema(schema)
            # With an empty registry, a `$ref` is never fetched.
            self._validator = validator(schema, registry=Registry())
        except SchemaError as error:
            raise TriodeError(
                f"the output schema is not valid at {error.json_path}: {error.message}"
            ) from None
        except RecursionError:
            raise TriodeError("the output schema is nested too deeply") from None
        except _UNUSABLE as error:
            raise TriodeError(f"the output schema or its $schema is not valid: {error}") from None

    @staticmethod
    def unfence(answer: str) -> str:
        fenced = _FENCED.fullmatch(answer)
        return fenced[1] if fenced else answer

    def problem_with(self, answer: str) -> str | None:
        try:
            check_size(data := answer.encode())
            check_depth(value := msgspec.json.decode(data))
        except (ValueError, RecursionError) as broken:
            return f"it is not JSON ({broken})"
        try:
            error = best_match(self._validator.iter_errors(value))
        except RecursionError:
            return "it nests too deeply to be checked, or the schema refers to itself without end"
        except Unresolvable as missing:
            raise TriodeError(f"the output schema refers to what it lacks: {missing.ref}") from None
        except _UNUSABLE as failure:
            raise TriodeError(f"the output schema cannot be applied: {failure}") from None
        return f"{error.json_path}: {error.message[:500]}" if error else None
