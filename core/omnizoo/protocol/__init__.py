"""OpenAI's request bodies as engine calls, and outputs as its response bodies. It knows nothing of HTTP frameworks.

    call = read_chat_request(body, llm.get_default_sampling_params())
    output = llm.chat(call.prompts[0], call.params, **call.keywords)[0]
    Reply(call, model_name).whole([output])    # or, after an exception: status, body = error_reply(error, body)

Paths and URLs pass through as they are: a caller that serves strangers must vet them, with `media_parts`.
"""

from omnizoo.protocol.errors import RequestError, error_reply
from omnizoo.protocol.parts import MediaPart, media_parts
from omnizoo.protocol.replies import Reply
from omnizoo.protocol.requests import Call, read_chat_request, read_completion_request

__all__ = [
    "Call",
    "MediaPart",
    "Reply",
    "RequestError",
    "error_reply",
    "media_parts",
    "read_chat_request",
    "read_completion_request",
]
