"""The published template folds one system message into the first user turn. It drops or refuses any other."""

from dataclasses import replace
from itertools import takewhile

from omnizoo.plugin import Message, Request
from omnizoo_gemma.common import TurnFormat


class FoldingFormat(TurnFormat):
    def render(self, request: Request, template_source: str | None = None) -> str:
        """The opening system messages become one, which is the user's own turn if none follows."""
        opening = [*takewhile(lambda message: message.role == "system", request.messages)]
        if opening and template_source is None:
            rest = request.messages[len(opening) :]
            text = "\n\n".join(self.content(message, request) for message in opening)
            role = "system" if rest and rest[0].role == "user" else "user"
            request = replace(request, messages=(Message(role=role, parts=(text,)), *rest))
        return super().render(request, template_source)
