"""A recording's growing transcription as a response, whole or streamed."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from starlette.responses import Response

from omnizoo.outputs import Abilities, Transcription
from omnizoo.protocol.transcript_formats import TranscriptWriter
from omnizoo.protocol.transcriptions import TranscriptionRequest, delta_event, done_event
from omnizoo.serve.middleware import warnings_header
from omnizoo.serve.request_log import Transcriptions
from omnizoo.serve.streams import EventStream, as_events
from omnizoo.work import off_loop

_MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


async def respond(growing: Transcriptions, body: TranscriptionRequest, abilities: Abilities) -> Response:
    writer = TranscriptWriter(body.response_format, abilities)
    if body.stream:
        return EventStream(_events(growing, body, writer))
    async with aclosing(growing):
        (heard,) = [_with_warnings(heard, body) async for heard in growing if heard.finished]
    content = await off_loop(writer.more, heard)
    if media_type := _MEDIA_TYPES.get(body.response_format):
        return Response(content, headers=warnings_header(heard.warnings), media_type=media_type)
    return Response(content, media_type="application/json")


async def _events(
    growing: Transcriptions, body: TranscriptionRequest, writer: TranscriptWriter
) -> AsyncGenerator[bytes, None]:
    async with aclosing(growing):
        async for heard in growing:
            ending = [done_event(_with_warnings(heard, body))] if heard.finished else []
            yield as_events([delta_event(writer.new_text(heard), heard), *ending])


def _with_warnings(heard: Transcription, body: TranscriptionRequest) -> Transcription:
    return replace(heard, warnings=[*heard.warnings, *body.warnings()])
