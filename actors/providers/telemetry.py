"""OpenTelemetry spans by the GenAI conventions. With `telemetry` off, nothing is loaded."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import unquote, urlsplit

import trio

from triode.pipeline.config.choices import DEFAULT_COLLECTOR
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.models.facts import Target
from triode.pipeline.sampling import Failed, Finished
from triode.version import __version__

if TYPE_CHECKING:
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

_FLUSH_SECONDS = 2
_PROVIDER_NAMES = {"azure": "azure.ai.openai", "gemini": "gcp.gemini"}
# One for each collector, since a daemon's callers may name different ones.
_exporters: dict[tuple[str, str, str], "TracerProvider"] = {}


class TracedModel(Protocol):
    """What a span says about a `Model`."""

    provider_id: str
    origin: str
    name: str
    target: Target
    settings: Settings


class Span:
    """Spans hold names, counts and kinds of error: never prompts, arguments or output."""

    def __init__(self, span: "trace.Span | None" = None) -> None:
        self._span = span

    def fail(self, kind: str) -> None:
        if self._span:
            from opentelemetry.trace import StatusCode

            self._span.set_attribute("error.type", kind)
            self._span.set_status(StatusCode.ERROR)

    def end_request(self, ending: Finished | Failed) -> None:
        if isinstance(ending, Failed):
            self.fail(ending.kind)
        elif self._span:
            self._span.set_attributes(
                {
                    "gen_ai.response.finish_reasons": [ending.reason],
                    "gen_ai.usage.input_tokens": ending.usage.input,
                    "gen_ai.usage.output_tokens": ending.usage.output,
                    "gen_ai.usage.cache_read.input_tokens": ending.usage.cached,
                    "gen_ai.usage.cache_creation.input_tokens": ending.usage.cache_written,
                }
            )


_OFF = nullcontext(Span())


def turn_span(model: TracedModel) -> AbstractContextManager[Span]:
    if not model.settings.config.telemetry:
        return _OFF
    attributes = _model_attributes(model) | {"gen_ai.agent.name": "triode"}
    return _span(model.settings, "invoke_agent", "triode", attributes)


def request_span(model: TracedModel) -> AbstractContextManager[Span]:
    if not model.settings.config.telemetry:
        return _OFF
    host = urlsplit(model.origin).hostname
    return _span(
        model.settings, "chat", model.name, _model_attributes(model) | {"server.address": host}
    )


def tool_span(settings: Settings, name: str, call_id: str) -> AbstractContextManager[Span]:
    if not settings.config.telemetry:
        return _OFF
    attributes = {"gen_ai.tool.name": name, "gen_ai.tool.call.id": call_id}
    return _span(settings, "execute_tool", name, attributes)


def prepare(settings: Settings) -> None:
    """Fails early if telemetry is on and cannot work."""
    if settings.config.telemetry:
        _exporter(settings)


async def flush() -> None:
    if _exporters:
        with trio.move_on_after(_FLUSH_SECONDS, shield=True):
            for exporter in list(_exporters.values()):
                await trio.to_thread.run_sync(exporter.force_flush, abandon_on_cancel=True)


def _model_attributes(model: TracedModel) -> dict[str, Any]:
    return {
        "gen_ai.provider.name": _PROVIDER_NAMES.get(model.provider_id, model.provider_id),
        "gen_ai.request.model": model.name,
        "gen_ai.conversation.id": model.target.thread_id,
    }


@contextmanager
def _span(
    settings: Settings, operation: str, subject: str, attributes: dict[str, Any]
) -> Iterator[Span]:
    from opentelemetry.trace import SpanKind

    tracer = _exporter(settings).get_tracer("triode", __version__)
    with tracer.start_as_current_span(
        f"{operation} {subject}",
        kind=SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL,
        attributes={"gen_ai.operation.name": operation, **attributes},
        record_exception=False,
        set_status_on_exception=False,
    ) as recorded:
        span = Span(recorded)
        try:
            yield span
        except BaseException as error:
            span.fail(type(error).__name__)
            raise


def _exporter(settings: Settings) -> "TracerProvider":
    env = settings.caller.env
    base = env.get("OTEL_EXPORTER_OTLP_ENDPOINT") or DEFAULT_COLLECTOR
    collector = (
        env.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or f"{base.rstrip('/')}/v1/traces",
        env.get("OTEL_EXPORTER_OTLP_HEADERS", ""),
        env.get("OTEL_SERVICE_NAME") or "triode",
    )
    if collector not in _exporters:
        _exporters[collector] = _start_exporter(*collector)
    return _exporters[collector]


def _start_exporter(url: str, header_list: str, service: str) -> "TracerProvider":
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise TriodeError(
            "`telemetry` needs an extra. Install triode again with '.[otel]' in place of '.'"
        ) from None
    pairs = (pair.partition("=") for pair in header_list.split(",") if "=" in pair)
    headers = {name.strip(): unquote(value.strip()) for name, _, value in pairs}
    resource = Resource.create({"service.name": service, "service.version": __version__})
    # At exit the SDK would wait long for a collector that is down; `flush` has a deadline.
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, headers=headers)))
    return provider
