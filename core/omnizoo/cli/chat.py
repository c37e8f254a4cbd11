"""Ask a model about images, video and audio, once or in a conversation."""

import argparse
import dataclasses
import shlex
from functools import partial
from typing import Any

from omnizoo.batch.columns import read_schema
from omnizoo.cli import console, flags
from omnizoo.cli.conversation import Conversation, media_part
from omnizoo.cli.interactive import converse
from omnizoo.cli.parser import Parser
from omnizoo.cli.recording import Recording
from omnizoo.sampling_params import StructuredOutputsParams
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
    add_form = partial(parser.add_argument, group=parser.add_mutually_exclusive_group())
    add_form("--schema", metavar="FILE", help="A JSON schema for the answer, or its file.")
    add_form("--regex", metavar="PATTERN", help="A regular expression that the whole answer matches.")
    add_form("--choice", action="append", metavar="TEXT", help="A possible answer. Repeat for each.")
    flags.add_sampling_flags(parser)
    flags.add_engine_flags(parser)


def _attachment(kind: str, source: str) -> tuple[str, str]:
    return kind, source


def _with_form(changes: dict[str, Any], arguments: argparse.Namespace) -> dict[str, Any]:
    if (arguments.schema, arguments.regex, arguments.choice) == (None, None, None):
        return changes
    if changes.keys() & {"structured_outputs", "response_format", "guided_decoding"}:
        raise InputError("Two flags set the answer's form. Keep --schema, --regex or --choice, or the other one.")
    schema = None if arguments.schema is None else read_schema(arguments.schema)
    form = StructuredOutputsParams(json=schema, regex=arguments.regex, choice=arguments.choice)
    return {**changes, "structured_outputs": form}


def run(arguments: argparse.Namespace) -> int:
    engine_args = flags.read_engine_args(arguments)
    sampling_changes = _with_form(flags.read_sampling_changes(arguments), arguments)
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
        conversation = Conversation(llm, params, arguments.system, arguments.use_audio, recording)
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
