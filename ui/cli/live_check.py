"""`triode doctor --live`: a few small requests that show what works with the chosen model.

They take the same path as a turn's, but hold nothing of the user's, and no call is carried out.
"""

import io
import re
from base64 import b64encode
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import msgspec
import trio
from msgspec.structs import replace

from triode.actors.providers.listing import with_name_split
from triode.actors.providers.model import Model, ModelLink, open_model_link
from triode.actors.providers.shared import open_providers
from triode.actors.stream_reader import read_stream
from triode.actors.system.clock import new_id
from triode.actors.tools.patch import PATCH_SPEC
from triode.actors.tools.shell import ExecCommand, Script
from triode.pipeline import history, sampling
from triode.pipeline.config.schema import ModelOverrides, Provider
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError, ungrouped
from triode.pipeline.history import Image, Item, Message, Text, ToolCall, ToolResult
from triode.pipeline.patch import Update, parse_patch
from triode.pipeline.patch.edits import ApplyPatch
from triode.pipeline.patch.rewrite import rewrite
from triode.pipeline.prompt.context import model_instructions
from triode.pipeline.sampling import Failed, ModelRequest, ToolSpec, Usage
from triode.pipeline.tools import schema_of
from triode.ui.text import one_line

_REQUEST_SECONDS = 120
_LONGEST_RETRY_DELAY = 10
# Some providers cache no prompt below 4,096 tokens. With these lines it is longer than that.
_FILLER = "".join(f"Line {n} only makes this prompt long enough to cache.\n" for n in range(350))
_ROOM_FOR_FILLER = 16_000
_CUT_OFF = "The output limit ended the answer early. Raise the model's max_output_tokens."
_WORD = "pineapple"
_BEFORE, _AFTER = b"name = shop\nport = 80\n", b"name = shop\nport = 8080\n"


class Finding(NamedTuple):
    """Only a problem would make a run fail."""

    subject: str
    verdict: Literal["ok", "warning", "problem", "skipped"]
    detail: str


class _Answer(msgspec.Struct):
    items: list[Item] = []
    usage: Usage = Usage()
    notices: list[str] = []
    failure: Failed | None = None

    @property
    def text(self) -> str:
        return " ".join(history.text_of(i.content) for i in self.items if isinstance(i, Message))

    @property
    def calls(self) -> list[ToolCall]:
        return [item for item in self.items if isinstance(item, ToolCall)]

    @property
    def quoted(self) -> str:
        said = self.text or " ".join(f"{call.name} {call.arguments}" for call in self.calls)
        return f'"{one_line(said, 120)}"'


async def check_live(settings: Settings, report: Callable[[Finding], None]) -> None:
    """Reports each finding as it is made. Raises `TriodeError` if no model can be chosen."""
    with ungrouped():
        async with open_providers() as providers, open_model_link(providers, new_id()) as link:
            settings = await with_name_split(providers, settings)
            await _Checks(link, await link.choose(settings), report).run()


class _Checks:
    def __init__(self, link: ModelLink, model: Model, report: Callable[[Finding], None]) -> None:
        self._link = link
        self._model = model
        self._report = report
        self._table = f'[models."{model.name}"]'
        self._spent = Usage()
        self._requests = 0

    async def run(self) -> None:
        model = self._model
        has_room = not model.facts.small and model.facts.context_window >= _ROOM_FOR_FILLER
        task = _user(_FILLER * has_room + "Run `cat word.txt` and tell me its output.")
        began = trio.current_time()
        first = await self._ask(model, task)
        if first.failure:
            fix = await self._find_fix(first.failure)
            self._report(Finding("request", "problem", f"{first.failure.message}\n{fix}".strip()))
            return
        seconds = trio.current_time() - began
        took = f"{model.name} on {model.provider_id} answered in {seconds:.1f} s"
        self._note(Finding("request", "ok", took), first)
        self._report(called := _judge_call(first))
        if called.verdict == "ok":
            await self._check_second_step(task, first)
            await self._check_patch()
        await self._check_image()
        self._report(Finding("usage", "ok", self._cost()))

    async def _check_second_step(self, task: Message, first: _Answer) -> None:
        results = (ToolResult(c.call_id, (Text(_WORD),), freeform=c.freeform) for c in first.calls)
        items = (task, *first.items, *results)
        second = await self._ask(self._model, *items)
        self._note(_judge_result(second), second)
        if second.failure:
            return
        if second.usage.input and not second.usage.cached:  # A cache may take a moment to fill.
            second = await self._ask(self._model, *items)
        self._report(_judge_cache(second))

    async def _check_patch(self) -> None:
        task = f"shop.ini holds:\n{_BEFORE.decode()}\nUse apply_patch to change the port to 8080."
        answer = await self._ask(self._model, _user(task))
        self._note(_judge_patch(answer), answer)

    async def _check_image(self) -> None:
        if not self._model.facts.images:
            fix = f"If it does, set images = true under {self._table}."
            self._report(Finding("image", "skipped", f"The model is taken to read none. {fix}"))
            return
        task = _user("Which colour fills this image? Answer in one word.", _green_square())
        answer = await self._ask(self._model, task)
        if re.search(r"\bgreen", answer.text, re.IGNORECASE) and not answer.notices:
            self._report(Finding("image", "ok", "The model named its colour."))
            return
        why = answer.failure.message if answer.failure else " ".join(answer.notices)
        why = why or f"Asked for the colour of a green square, the model said {answer.quoted}."
        fix = f"If it reads no images, set images = false under {self._table}."
        self._report(Finding("image", "warning", f"{why}\n{fix}"))

    async def _find_fix(self, failure: Failed) -> str:
        """Tries the settings that most often cause a refusal, and names the one that helps."""
        if failure.kind == "request":
            for change, settings in _alternatives(self._model, failure.status):
                if not (await self._ask(await self._link.choose(settings), _user("Hi."))).failure:
                    return f"It works with {change}."
        return ""

    def _note(self, finding: Finding, answer: _Answer) -> None:
        """Reports the finding, unless the request failed, and what triode noticed on the way."""
        subject, failure = finding.subject, answer.failure
        self._report(Finding(subject, "problem", failure.message) if failure else finding)
        for notice in answer.notices:
            self._report(Finding(subject, "warning", notice))

    def _cost(self) -> str:
        spent, dollars = self._spent, self._model.cost(self._spent)
        price = f", ${dollars:.3f}" if dollars else ""
        return f"{self._requests} requests, {spent.input:,} tokens in, {spent.output:,} out{price}"

    async def _ask(self, model: Model, *items: Item) -> _Answer:
        model.connection.policy = replace(model.connection.policy, retries=1)
        answer = _Answer(failure=Failed("connection", f"No answer in {_REQUEST_SECONDS} s."))
        to_here, events = trio.open_memory_channel[list[sampling.StreamEvent]](1)
        with trio.move_on_after(_REQUEST_SECONDS) as waiting:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(read_stream, model, _request(model, items), to_here)
                async for batch in events:
                    for event in batch:
                        match event:
                            case sampling.ItemDone(item):
                                answer.items.append(item)
                            case sampling.Notice(message):
                                answer.notices.append(message)
                            case sampling.Retrying() if event.delay > _LONGEST_RETRY_DELAY:
                                wait = f"It asks for a wait of {event.delay:.0f} s."
                                answer.failure = Failed("rate", f"{event.cause} {wait}")
                                waiting.cancel()
                            case sampling.Finished(usage, reason):
                                answer.usage, answer.failure = usage, None
                                answer.notices += [_CUT_OFF] * (reason == "length")
                            case Failed():
                                answer.failure = event
        self._spent += answer.usage
        self._requests += 1
        return answer


def _request(model: Model, items: tuple[Item, ...]) -> ModelRequest:
    small = model.facts.small
    arguments = schema_of(Script if small else ExecCommand)
    shell = ToolSpec("exec_command", "Run a shell command.", arguments)
    return ModelRequest(
        instructions=model_instructions(small),
        tools=(shell, PATCH_SPEC),
        items=items,
        turn_id="check",
    )


def _alternatives(model: Model, status: int | None) -> Iterator[tuple[str, Settings]]:
    settings, config = model.settings, model.settings.config
    if status in (404, 405):
        table = config.model_providers.get(model.provider_id, Provider())
        if table.base_url and model.target.wire != "chat":
            tables = config.model_providers | {model.provider_id: replace(table, wire_api="chat")}
            change = f'wire_api = "chat" under [model_providers.{model.provider_id}]'
            yield change, replace(settings, config=replace(config, model_providers=tables))
        return
    own = config.models.get(model.name, ModelOverrides())
    for change, applies, facts in (
        ("freeform_tools = false", model.facts.freeform_tools, replace(own, freeform_tools=False)),
        ("efforts = []", model.facts.efforts, replace(own, efforts=())),
    ):
        if applies:
            changed = replace(config, models=config.models | {model.name: facts})
            yield f'{change} under [models."{model.name}"]', replace(settings, config=changed)


def _judge_call(answer: _Answer) -> Finding:
    if any(call.name == "exec_command" and "word.txt" in call.arguments for call in answer.calls):
        return Finding("tool call", "ok", "The model asked to run the command.")
    if not answer.calls and re.search(r"exec_command|tool_call", answer.text):
        fix = (
            "The server leaves calls in the text. Start llama-server with --jinja, or vLLM with "
            "--enable-auto-tool-choice and the model's --tool-call-parser."
        )
    else:
        fix = "Choose a model that was trained to use tools."
    said = f"Asked to run a command, the model said {answer.quoted}."
    return Finding("tool call", "problem", f"{said}\n{fix}")


def _judge_result(answer: _Answer) -> Finding:
    if _WORD in answer.text.lower():
        return Finding("second step", "ok", "The model read the command's output.")
    return Finding(
        "second step",
        "problem",
        f'The output was "{_WORD}", but the model said {answer.quoted}.\n'
        "Check that the server's chat template passes on tool results, or choose another model.",
    )


def _judge_cache(answer: _Answer) -> Finding:
    usage = answer.usage
    if answer.failure:
        return Finding("cache", "warning", answer.failure.message)
    if not usage.input:
        unknown = "The server reports no token counts, so costs and the cache cannot be shown."
        return Finding("cache", "warning", unknown)
    if usage.cached:
        return Finding("cache", "ok", f"{usage.cached:,} of {usage.input:,} tokens came from it.")
    return Finding(
        "cache",
        "warning",
        f"None of {usage.input:,} repeated tokens was reported as cached, so each step may cost "
        "the whole conversation.\nTurn on prompt caching in the server or gateway. For Claude, "
        'use wire_api = "anthropic".',
    )


def _judge_patch(answer: _Answer) -> Finding:
    call = next((call for call in answer.calls if call.name == "apply_patch"), None)
    fault = f"The model made no patch, but said {answer.quoted}."
    try:
        if call:
            text = call.arguments
            text = text if call.freeform else msgspec.json.decode(text, type=ApplyPatch).input
            match parse_patch(text):
                case [Update(chunks=chunks)] if rewrite(_BEFORE, chunks).data == _AFTER:
                    return Finding("patch", "ok", "The model's patch makes the change.")
            fault = "The model's patch does not make the change that was asked for."
    except (TriodeError, msgspec.DecodeError) as error:
        fault = f"The model's patch does not apply: {one_line(str(error), 200)}"
    fix = "It can try again, or edit files with commands. A larger model does better."
    return Finding("patch", "warning", f"{fault}\n{fix}")


def _user(text: str, *images: Image) -> Message:
    return Message("user", (Text(text), *images))


def _green_square() -> Image:
    from PIL.Image import new

    new("RGB", (128, 128), (0, 160, 0)).save(png := io.BytesIO(), "PNG")
    return Image(f"data:image/png;base64,{b64encode(png.getvalue()).decode()}")
