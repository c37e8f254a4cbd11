"""Answer or transcribe a folder of files, or run an OpenAI batch file, into JSONL or CSV. The same command resumes."""

import argparse
import asyncio
import sys
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omnizoo import cluster
from omnizoo.batch.columns import Columns, read_schema
from omnizoo.batch.records import Assignment, Job, Listening, Question, Result
from omnizoo.cli import console, flags
from omnizoo.cli.parser import Parser, flag_for
from omnizoo.engine_args import EngineArgs
from omnizoo.types import InputError

if TYPE_CHECKING:
    from omnizoo.batch.output import Output

_SOME_ROWS_FAILED = 3
_INPUT_HELP = "A JSONL file of requests, a folder, a file, or a glob in quotes. Repeatable."


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s MODEL -i INPUT -o OUTPUT [--prompt TEXT] [--schema FILE] [options]"
    add = parser.add_argument
    add("-i", "--input", "--input-file", action="append", required=True, help=_INPUT_HELP)
    add("-o", "--output", "--output-file", required=True, help="A .jsonl or .csv file.")
    add("--prompt", metavar="TEXT", help="What to ask about each file. Without it, recordings are transcribed.")
    add("--system", "--system-prompt", metavar="TEXT", help="A system message to go before the prompt.")
    add("--schema", metavar="FILE", help="A JSON schema for the answers, or its file. Each field gets a column.")
    add("--include-reasoning", action="store_true", help="Keep the model's thoughts, in a column of their own.")
    add("--retry-failed", action="store_true", help="Redo the rows that have an error.")
    add("--redo-changed", action="store_true", help="Replace the rows of inputs that have changed since.")
    group = flags.add_listening_flags(parser)
    add("--timestamps", group=group, action="store_true", default=None, help="Keep the timed segments, in a column.")
    flags.add_ray_flags(parser)
    flags.add_sampling_flags(parser, leave_out=("response_format", "guided_decoding"))
    flags.add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from omnizoo.batch.inputs import BatchFile, MediaFiles
    from omnizoo.batch.output import Output, own_files
    from omnizoo.batch.settings import describe_settings

    sampling = flags.read_sampling_changes(arguments)
    sampling |= {"include_reasoning": True} if arguments.include_reasoning else {}
    assignment, engine_args = _read_assignment(arguments, sampling), flags.read_engine_args(arguments)
    cluster.check_flags(arguments.ray, arguments.replicas)
    path = Path(arguments.output).expanduser()
    only_sound = isinstance(assignment, Listening)
    jobs = MediaFiles(arguments.input, own_files(path), only_sound) if assignment else BatchFile(*arguments.input)
    if only_sound and (idle := sampling.keys() - {"temperature"}):
        raise InputError(f"{flag_for(min(idle))} does not apply to transcribing. Leave it out, or ask with --prompt.")
    columns = Columns(assignment, arguments.include_reasoning)
    with Output(path, columns, describe_settings(engine_args, sampling, assignment)) as output:
        output.plan(jobs, retry_failed=arguments.retry_failed, redo_changed=arguments.redo_changed)
        if skipped := jobs.describe_skipped():
            console.note(skipped)
        if not output.progress.total:
            raise InputError(f"There is nothing to answer in {' and '.join(map(repr, arguments.input))}.")
        if output.progress.left:
            try:
                with _running(arguments, engine_args, sampling, assignment, output.remaining(jobs)) as results:
                    asyncio.run(_write_all(results, output))
            except KeyboardInterrupt:
                console.note(f"Stopped with {output.progress.left:,} left. Run the same command to carry on.")
                raise
        output.finish()
    return _report(output, path)


@contextmanager
def _running(
    arguments: argparse.Namespace,
    args: EngineArgs,
    sampling: dict[str, Any],
    assignment: Assignment,
    jobs: Iterable[Job],
) -> Iterator[AsyncGenerator[Result, None]]:
    if arguments.ray is not None:
        with cluster.connect(arguments.ray, arguments.replicas, args) as replicas:
            from omnizoo.batch.on_ray import run_on_ray

            yield run_on_ray(jobs, sampling, assignment, replicas)
        return
    from omnizoo.batch.runner import BatchRunner
    from omnizoo.frontend import Frontend

    with Frontend(args) as front:
        # Twice what can run, so that the next are ready when a place falls free.
        yield BatchRunner(front, sampling, assignment).run(jobs, 2 * args.max_num_seqs)


def _read_assignment(arguments: argparse.Namespace, sampling: dict[str, Any]) -> Assignment:
    from omnizoo.batch.inputs import names_media

    listening = flags.read_listening(arguments)
    if arguments.prompt is None and (arguments.schema is not None or arguments.system is not None):
        raise InputError("--schema and --system go with --prompt. In a JSONL file, each request holds its own.")
    if arguments.prompt is None and all(map(names_media, arguments.input)):
        return Listening(**listening)
    if listening:
        raise InputError(
            "--language, --translate, --initial-prompt and --timestamps go with recordings, and without --prompt."
        )
    if arguments.prompt is None:
        return None
    if arguments.schema is not None and "structured_outputs" in sampling:
        raise InputError("--schema and --structured-outputs each set the answer's form. Keep one.")
    schema = None if arguments.schema is None else read_schema(arguments.schema)
    return Question(prompt=arguments.prompt, system=arguments.system, schema=schema)


async def _write_all(results: AsyncGenerator[Result, None], output: "Output") -> None:
    from tqdm import tqdm

    progress = output.progress
    seconds = 0.2 if sys.stderr.isatty() else 30  # a log needs few lines
    done = progress.total - progress.left
    with tqdm(total=progress.total, initial=done, unit="row", smoothing=0, mininterval=seconds, maxinterval=60) as bar:
        async with aclosing(results):
            async for result in results:
                output.write(result)
                bar.set_postfix(failed=progress.failed, refresh=False)
                bar.update()


def _report(output: "Output", path: Path) -> int:
    progress = output.progress
    if progress.without_input:
        console.note(f"Rows that were kept though their inputs have gone: {progress.without_input:,}.")
    advice = " The error column says why; --retry-failed redoes them." if progress.failed else ""
    console.note(f"{path}: {progress.answered:,} answered, {progress.failed:,} failed.{advice}")
    return _SOME_ROWS_FAILED if progress.failed else 0
