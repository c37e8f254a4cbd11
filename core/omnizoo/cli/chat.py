"""Ask a model about images, video and audio, once or in a conversation."""

import argparse
import dataclasses
from functools import partial

from omnizoo.cli import console, flags
from omnizoo.cli.conversation import Conversation, media_part
from omnizoo.cli.interactive import converse
from omnizoo.types import KINDS

# A chat shows the text of one answer and nothing else. Its --seed is the engine's.
_NOT_FOR_CHAT = (
    "n",
    "logprobs",
    "prompt_logprobs",
    "detokenize",
    "spaces_between_special_tokens",
    "output_kind",
    "seed",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [--image|--video|--audio FILE] [--prompt TEXT] [options]"
    for kind in KINDS:  # into one list, so that they keep their order
        parser.add_argument(
            f"--{kind}",
            dest="media",
            action="append",
            default=[],
            type=partial(_attachment, kind),
            metavar="FILE",
            help="A path or URL. Repeat for more.",
        )
    parser.add_argument("--prompt", metavar="TEXT", help="The question. Without it, each line of input is a message.")
    parser.add_argument("--system", "--system-prompt", metavar="TEXT", help="A system message to open with.")
    flags.add_sampling_flags(parser, leave_out=_NOT_FOR_CHAT)
    flags.add_engine_flags(parser)


def _attachment(kind: str, source: str) -> tuple[str, str]:
    return kind, source


def run(arguments: argparse.Namespace) -> int:
    engine_args = flags.read_engine_args(arguments)
    sampling_changes = flags.read_sampling_changes(arguments)
    media = [media_part(kind, source) for kind, source in arguments.media]
    console.tolerate_encodings()

    from omnizoo.async_llm import AsyncLLM

    llm = AsyncLLM.from_engine_args(engine_args)
    try:
        params = dataclasses.replace(llm.get_default_sampling_params(), **sampling_changes)
        conversation = Conversation(llm, params, arguments.system)
        if arguments.prompt is None:
            return converse(conversation, media)
        conversation.ask(arguments.prompt, media)
        return 0
    finally:
        llm.shutdown()
