"""Checks requests and events against the types of the official OpenAI and Anthropic packages."""

import collections.abc
import functools
import importlib
import types
import typing

import typing_extensions

_REQUESTS = {
    "responses": "openai.types.responses.response_create_params.ResponseCreateParamsStreaming",
    "websocket": "openai.types.responses.responses_client_event_param.ResponseCreate",
    "chat": "openai.types.chat.completion_create_params.CompletionCreateParamsStreaming",
    "anthropic": "anthropic.types.message_create_params.MessageCreateParamsStreaming",
    "anthropic-beta": "anthropic.types.beta.message_create_params.MessageCreateParamsStreaming",
    "groq": "groq.types.chat.completion_create_params.CompletionCreateParams",
    "mistral": "mistralai.client.models.ChatCompletionStreamRequestTypedDict",
}
_EVENTS = {
    "responses": "openai.types.responses.ResponseStreamEvent",
    "chat": "openai.types.chat.ChatCompletionChunk",
    "anthropic": "anthropic.types.RawMessageStreamEvent",
}
# Keys that servers take and the packages do not list.
_EXTENSIONS = {"reasoning_content", "reasoning_details", "extra_content"}
_EXTENSIONS |= {"client_metadata", "generate"}


def _load(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def check_request(seen):
    check_body("websocket" if seen.websocket else seen.wire, seen.body)


def check_body(transport, body):
    assert not (problem := _mismatch(body, _load(_REQUESTS[transport]), "body")), problem


def check_event(wire, event):
    _event_type(wire).validate_python(event)


@functools.cache
def _event_type(wire):
    from pydantic import TypeAdapter

    return TypeAdapter(_load(_EVENTS[wire]))


@functools.cache
def _fields(typed_dict):
    hints = typing_extensions.get_type_hints(typed_dict, include_extras=True)
    required = {k for k, hint in hints.items() if typing.get_origin(hint) is typing.Required}
    return hints, required


def _mismatch(value, hint, path):
    """Where a value departs from a type. Pydantic would skip unknown keys and lazy iterables."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if typing_extensions.is_typeddict(hint):
        return _dict_mismatch(value, hint, path)
    if hasattr(hint, "__value__") and args:  # Mistral's `Nullable[...]`.
        return None if value is None else _mismatch(value, args[0], path)
    if hasattr(hint, "__value__"):
        return _mismatch(value, hint.__value__, path)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return _mismatch(value, args[0], path)
    if origin in (typing.Union, types.UnionType):
        problems = [_mismatch(value, option, path) for option in args]
        return None if None in problems else max(problems, key=len)
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        if isinstance(value, list):
            problems = (_mismatch(v, args[0], f"{path}[{n}]") for n, v in enumerate(value))
            return next(filter(None, problems), None)
        fits = False
    elif origin in (typing.Literal, typing_extensions.Literal):
        fits = value in args
    else:
        fits = hint is object or isinstance(value, origin or hint)
    return None if fits else f"{path} is wrong"


def _dict_mismatch(value, hint, path):
    hints, required = _fields(hint)
    if not isinstance(value, dict) or ("type" in hints and _type_differs(value, hints)):
        return f"{path} is wrong"
    if odd := (required - value.keys()) | (value.keys() - hints.keys() - _EXTENSIONS):
        return f"{path} ({hint.__name__}) has or lacks {odd}"
    problems = (_mismatch(v, hints[k], f"{path}.{k}") for k, v in value.items() if k in hints)
    return next(filter(None, problems), None)


def _type_differs(value, hints):
    return "type" in value and _mismatch(value["type"], hints["type"], "")
