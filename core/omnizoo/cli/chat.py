"""Ask a model about images, video and audio, once or in a conversation."""

import argparse
import dataclasses
import shlex
from functools import partial

from omnizoo.cli import answer_flags, console, flags
from omnizoo.cli.conversation import Conversation, media_part
from omnizoo.cli.interactive import converse
from omnizoo.cli.parser import Parser
from omnizoo.cli.recording import Recording
from omnizoo.types import KINDS, InputError


def add_arguments(parser: Parser) -> None:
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
    parser.add_argument("--use-audio", action="store_true", help="Hear each video too, a frame and a second at a time.")
    parser.add_argument("--speak", metavar="FILE", help="Also speak the answers, into this WAV file.")
    parser.add_argument("--prompt", metavar="TEXT", help="The question. Without it, each line of input is a message.")
    parser.add_argument("--system", "--system-prompt", metavar="TEXT", help="A system message to open with.")
    answer_flags.add(parser)
    flags.add_sampling_flags(parser)
    flags.add_engine_flags(parser)


def _attachment(kind: str, source: str) -> tuple[str, str]:
    return kind, source


def run(arguments: argparse.Namespace) -> int:
    engine_args, adapter = answer_flags.read_engine(arguments)
    sampling_changes = answer_flags.read_sampling_changes(arguments)
    media = [media_part(kind, source) for kind, source in arguments.media]
    if arguments.use_audio and arguments.prompt is not None and all(part["type"] != "video" for part in media):
        raise InputError("--use-audio applies to videos, and there is none. Add --video FILE, or leave it out.")
    sources = [source for _, source in arguments.media]
    recording = None if arguments.speak is None else Recording(arguments.speak, sources)
    console.tolerate_encodings()

    from omnizoo.async_llm import AsyncLLM

    llm = AsyncLLM.from_engine_args(engine_args)
    try:
        if not llm.abilities.chats:
            command = shlex.join(["omnizoo", "transcribe", engine_args.model, *(sources[:1] or ["FILE"])])
            raise InputError(f"This model only transcribes. Run: {command}")
        params = dataclasses.replace(llm.get_default_sampling_params(), **sampling_changes)
        conversation = Conversation(llm, params, arguments.system, arguments.use_audio, recording, adapter)
        status = 0
        if arguments.prompt is None:
            status = converse(conversation, media)
        else:
            conversation.ask(arguments.prompt, media)
        if recording and recording.is_empty:
            console.note(f"warning: nothing was spoken, so {arguments.speak} was not written.")
        return status
    finally:
        llm.shutdown()
        if recording:
            recording.close()
