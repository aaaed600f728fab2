"""Requests for dictation, and for a spoken conversation about a thread."""

from functools import partial

from triode.actors.providers.auth import Authentication, authentication_for
from triode.actors.providers.keys import endpoint_for, provider_to_ask
from triode.actors.server.connection import Connection, Handlers, ResultWithFollowUp
from triode.actors.server.realtime import Realtime
from triode.actors.voice.dictation import Dictation
from triode.pipeline.config.settings import Settings
from triode.pipeline.errors import TriodeError
from triode.pipeline.protocol import voice
from triode.pipeline.protocol.base import Empty, ProtocolError
from triode.pipeline.wire.realtime import INSTRUCTIONS


async def prepare(connection: Connection, request: voice.DictationPrepare) -> voice.DictationState:
    settings = connection.settings(request.cwd)
    return await _dictation(connection, settings).prepare(settings)


async def transcribe(connection: Connection, request: voice.DictationTranscribe) -> voice.Dictated:
    request.audio.check()
    settings = connection.settings(request.cwd)
    dictation = _dictation(connection, settings)
    return voice.Dictated(await dictation.transcribe(request.audio, request.context, settings))


async def start(connection: Connection, request: voice.RealtimeStart) -> ResultWithFollowUp:
    thread = connection.threads.get(request.thread_id)
    if thread.id in connection.conversations:
        raise ProtocolError(f"a conversation about thread {thread.id} is running already")
    settings = connection.thread_settings(thread.id)
    options = settings.config.voice
    instructions = request.prompt or INSTRUCTIONS
    if request.include_startup_context is not False:
        instructions += f"\nThe project is called {settings.caller.cwd.name}."
    realtime = Realtime(thread, connection, _authentication(connection, settings))
    realtime.conversation.configure(request.output_modality, instructions, options.speaker)
    connection.conversations[thread.id] = realtime
    forget = partial(connection.conversations.pop, thread.id)
    model = request.model or options.realtime_model
    started = await connection.server.handlers.start(realtime.run, model, forget)
    return ResultWithFollowUp(Empty(), partial(connection.deliver, started))


async def append_audio(connection: Connection, request: voice.RealtimeAppendAudio) -> Empty:
    request.audio.check()
    if (request.audio.sample_rate, request.audio.num_channels) != (voice.SAMPLE_RATE, 1):
        raise ProtocolError(f"the audio must have one channel at {voice.SAMPLE_RATE} Hz")
    _realtime(connection, request).conversation.add_audio(request.audio.data)
    return Empty()


async def append_text(connection: Connection, request: voice.RealtimeAppendText) -> Empty:
    _realtime(connection, request).conversation.add_text(request.text, request.role)
    return Empty()


async def append_speech(connection: Connection, request: voice.RealtimeAppendSpeech) -> Empty:
    _realtime(connection, request).conversation.report(request.text)
    return Empty()


async def interrupt(connection: Connection, request: voice.RealtimeInterrupt) -> Empty:
    _realtime(connection, request).conversation.interrupt()
    return Empty()


async def stop(connection: Connection, request: voice.RealtimeStop) -> Empty:
    if realtime := connection.conversations.get(request.thread_id):
        realtime.scope.cancel()
        await realtime.ended.wait()
    return Empty()


async def list_voices(connection: Connection, _: object) -> voice.VoicesListed:
    speaker = connection.settings().config.voice.speaker
    return voice.VoicesListed(voice.Voices((), voice.VOICES, speaker, speaker))


def _dictation(connection: Connection, settings: Settings) -> Dictation:
    server, model = connection.server, settings.config.voice.dictation_model
    if model not in server.dictation or server.dictation[model].ended:
        server.dictation[model] = Dictation()
        server.handlers.start_soon(server.dictation[model].run, settings)
    return server.dictation[model]


def _authentication(connection: Connection, settings: Settings) -> Authentication:
    id, caller = settings.config.voice.provider, settings.caller
    if (required := settings.requirements.model_provider) not in (None, id):
        raise TriodeError(f"The administrator allows only the provider {required}.")
    endpoint = endpoint_for(id, provider_to_ask(id, settings, "voice.provider"), caller)
    if endpoint.proxy:  # The WebSocket library cannot use one, and going around it is no option.
        raise TriodeError(f"A conversation cannot go through the proxy for {endpoint.host}.")
    providers = connection.threads.services.providers
    return authentication_for(endpoint, caller, providers.tokens, providers.nursery)


def _realtime(connection: Connection, request: voice.RealtimeRequest) -> Realtime:
    if request.thread_id not in connection.conversations:
        raise ProtocolError(f"no conversation about thread {request.thread_id} is running")
    return connection.conversations[request.thread_id]


HANDLERS: Handlers = {
    voice.DictationPrepare: prepare,
    voice.DictationTranscribe: transcribe,
    voice.RealtimeStart: start,
    voice.RealtimeAppendAudio: append_audio,
    voice.RealtimeAppendText: append_text,
    voice.RealtimeAppendSpeech: append_speech,
    voice.RealtimeInterrupt: interrupt,
    voice.RealtimeStop: stop,
    voice.RealtimeListVoices: list_voices,
}
