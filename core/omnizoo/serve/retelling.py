"""A chat's answer as a response of another API, whole or streamed."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.responses import Response

from omnizoo.protocol.responses import Json, ResponseBuilder, is_large
from omnizoo.protocol.translation import Reteller, Translation
from omnizoo.serve.request_log import Tally
from omnizoo.serve.streams import EventStream, News, as_named_events
from omnizoo.work import off_loop


async def retell(
    outputs: AsyncGenerator[News, None], builder: ResponseBuilder, chat: Translation, reteller: Reteller, tally: Tally
) -> Response:
    def events(news: News) -> list[Json]:
        found: list[Json] = []
        for _, output in news:
            part = builder.whole([output])
            found += reteller.events({**part, "warnings": list(map(chat.reworded, part["warnings"]))})
        if reteller.whole.get("object") == "response":
            found = [{**event, "sequence_number": number} for number, event in enumerate(found, tally.num_events)]
            tally.num_events += len(found)
            tally.response = reteller.whole if output.finished else None
        return found

    def written(news: News) -> bytes:
        found = events(news)
        return as_named_events(found) if chat.body["stream"] else json.dumps(reteller.whole).encode()

    async def parts() -> AsyncGenerator[bytes, None]:
        with chat.in_own_words():
            async with aclosing(outputs):
                async for news in outputs:
                    yield await off_loop(written, news) if is_large([output for _, output in news]) else written(news)

    if chat.body["stream"]:
        return EventStream(parts(), b"")
    return Response([part async for part in parts()][-1], media_type="application/json")
