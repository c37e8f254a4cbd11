"""Write down the speech in an audio or video file, as text or subtitles."""

import argparse
import sys
from pathlib import Path
from typing import Any, get_args

from omnizoo.batch.records import Listening
from omnizoo.cli import console, flags
from omnizoo.cli.conversation import media_part
from omnizoo.cli.parser import Parser
from omnizoo.cli.transcript_file import TranscriptFile
from omnizoo.engine_args import EngineArgs
from omnizoo.outputs import Transcription
from omnizoo.protocol.transcript_formats import SUBTITLES, Format, TranscriptWriter
from omnizoo.types import InputError

_FORMATS: dict[str, Format] = {".txt": "text", ".srt": "srt", ".vtt": "vtt", ".json": "verbose_json"}
_BAR = "{percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s [{elapsed}<{remaining}]"


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s MODEL FILE [-o OUTPUT] [--language CODE] [options]"
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", help=f"A file that ends in {', '.join(_FORMATS)}. Default: stdout.")
    add("--format", "--response-format", choices=get_args(Format), help="Default: by the output's name, or text.")
    flags.add_listening_flags(parser, "--prompt")
    add("--temperature", type=float, metavar="X", help="Where to start. It rises if a passage comes out badly.")
    model = flags.add_engine_flags(parser)
    file = add("file", metavar="FILE", help="A path, a URL or a pipe.")
    # argparse would pass over an optional MODEL if a flag stood between it and FILE.
    model.nargs, file.required = None, False


def run(arguments: argparse.Namespace) -> int:
    if arguments.file is None and "EngineArgs.model" in arguments:
        arguments.model, arguments.file = None, arguments.model
    if arguments.file is None:
        raise InputError("Name a model and a file, as in: omnizoo transcribe openai/whisper-base talk.mp3")
    form = _format_of(arguments)
    listening = Listening(**flags.read_listening(arguments), timestamps=form in SUBTITLES or None)
    engine_args, source = flags.read_engine_args(arguments), media_part("audio", arguments.file)["audio"]
    console.tolerate_encodings()
    with TranscriptFile(arguments.output, arguments.file) as output:
        heard = _transcribe(engine_args, source, listening, arguments.temperature, form, output)
    for warning in heard.warnings if heard.text else [*heard.warnings, "no speech was found."]:
        console.note(f"warning: {warning}")
    return 0


def _format_of(arguments: argparse.Namespace) -> Format:
    form = arguments.format or (_FORMATS.get(Path(arguments.output).suffix.lower()) if arguments.output else "text")
    if form is None:
        raise InputError(f"{arguments.output!r} ends in none of {', '.join(_FORMATS)}. Rename it, or add --format.")
    return form


def _transcribe(
    args: EngineArgs, source: Any, listening: Listening, temperature: float | None, form: Format, output: TranscriptFile
) -> Transcription:
    from tqdm import tqdm

    from omnizoo import transcription
    from omnizoo.batch.transcribing import order_for
    from omnizoo.frontend import Frontend
    from omnizoo.startup.abilities import abilities_of
    from omnizoo.startup.config import configure

    # All that can be refused is, before weights are downloaded or read.
    order, config = order_for(listening, temperature, args.seed), configure(args, needs_weights=False)
    order.task_for(config.family, abilities := abilities_of(config))
    sound, writer = transcription.open_sound(config, source), TranscriptWriter(form, abilities)
    duration, interval = (
        sound.size.num_samples / sound.rate,
        0.2 if sys.stderr.isatty() else 30,
    )  # a log needs few lines
    with Frontend(args) as front, tqdm(total=duration, bar_format=_BAR, mininterval=interval, maxinterval=60) as bar:

        def show(heard: Transcription) -> None:
            bar.update(heard.seconds_done - bar.n)
            if not output.is_terminal:
                output.write(writer.more(heard))
            elif piece := writer.more(heard):  # in whole lines, above the bar
                bar.write(piece.lstrip(" ").removesuffix("\n"))

        return transcription.transcribe(front, sound, order, show)
