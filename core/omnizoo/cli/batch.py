"""Answer, transcribe or convert many files, or run an OpenAI batch file. The same command resumes."""

import argparse
import asyncio
import sys
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omnizoo import cluster
from omnizoo.batch.columns import Columns
from omnizoo.batch.records import Assignment, Job, Listening, Question, Result
from omnizoo.cli import answer_flags, console, flags
from omnizoo.cli.parser import Parser, flag_for
from omnizoo.engine_args import EngineArgs
from omnizoo.types import KINDS, InputError, Kind

if TYPE_CHECKING:
    from omnizoo.batch.manifests import Manifest
    from omnizoo.batch.output import Output

_HEARD: tuple[Kind, ...] = ("video", "audio")
_SEEN: tuple[Kind, ...] = ("image",)
_SOME_ROWS_FAILED = 3
_MOST_NOTES_SHOWN = 20
_INPUT_HELP = "A folder, a file, a glob in quotes, a CSV or JSONL manifest, or a JSONL file of requests. Repeatable."


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s MODEL -i INPUT -o OUTPUT [--prompt TEXT] [--schema FILE] [options]"
    add = parser.add_argument
    add("-i", "--input", "--input-file", action="append", required=True, help=_INPUT_HELP)
    add("-o", "--output", "--output-file", required=True, help="A .jsonl or .csv file; with --format md, a folder.")
    add("--format", choices=["md"], help="Convert each document, page by page, into a Markdown file.")
    add("--per-page", action="store_true", help="Ask about each page of a PDF or TIFF alone, in a row of its own.")
    add("--prompt", metavar="TEXT", help="What to ask about each file. Without it, recordings are transcribed.")
    add("--system", "--system-prompt", metavar="TEXT", help="A system message to go before the prompt.")
    answer_flags.add(parser)
    add("--confidence", action="store_true", help="Add the lowest token probability of each field, or of the answer.")
    add("--ordered", action="store_true", help="Put the finished job's rows in the inputs' order.")
    add("--include-reasoning", action="store_true", help="Keep the model's thoughts, in a column of their own.")
    add("--retry-failed", action="store_true", help="Redo the rows that have an error.")
    add("--redo-changed", action="store_true", help="Replace the rows of inputs that have changed since.")
    group = flags.add_listening_flags(parser)
    add("--timestamps", group=group, action="store_true", default=None, help="Keep the timed segments, in a column.")
    flags.add_ray_flags(parser)
    flags.add_sampling_flags(parser, leave_out=("response_format", "guided_decoding"))
    flags.add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from omnizoo.batch.markdown import MarkdownFolder
    from omnizoo.batch.output import Output
    from omnizoo.batch.settings import describe_settings

    engine_args, adapter = answer_flags.read_engine(arguments)
    cluster.check_flags(arguments.ray, arguments.replicas)
    sampling = answer_flags.read_sampling_changes(arguments)
    sampling |= {"include_reasoning": True} if arguments.include_reasoning else {}
    if arguments.format and (arguments.confidence or sampling.keys() & {"structured_outputs", "include_reasoning"}):
        raise InputError(
            "Markdown has no place for a schema, a choice, a pattern, confidence or thoughts. "
            "Use --per-page and a table instead of --format md."
        )
    schema = sampling.pop("structured_outputs").json if arguments.schema is not None else None
    path, manifest = Path(arguments.output).expanduser(), _read_manifest(arguments.input)
    assignment = _read_assignment(arguments, schema, manifest)
    if isinstance(assignment, Listening) and (idle := sampling.keys() - {"temperature"}):
        flag = flag_for("regex" if arguments.regex else "choice" if arguments.choice else min(idle))
        raise InputError(f"{flag} does not apply to transcribing. Leave it out, or ask with --prompt.")
    sampling |= {"adapter": adapter} if adapter else {}
    columns = Columns(assignment, arguments.include_reasoning, manifest.columns if manifest else ())
    settings = describe_settings(engine_args, sampling, assignment)
    output = (MarkdownFolder if arguments.format else Output)(path, columns, settings)
    jobs = manifest or _list_jobs(arguments.input, assignment, path)
    if isinstance(assignment, Question) and assignment.per_page:
        from omnizoo.batch.pages import by_page

        jobs = by_page(jobs, engine_args, takes_clips=not assignment.markdown)
    with output:
        output.plan(jobs, retry_failed=arguments.retry_failed, redo_changed=arguments.redo_changed)
        if not output.progress.total:
            raise InputError(f"There is nothing to answer in {' and '.join(map(repr, arguments.input))}.")
        if output.progress.left:
            try:
                with _running(arguments, engine_args, sampling, assignment, output.remaining(jobs)) as results:
                    asyncio.run(_write_all(results, output))
            except KeyboardInterrupt:
                console.note(f"Stopped with {output.progress.left:,} left. Run the same command to carry on.")
                raise
        output.finish(jobs if arguments.ordered else None)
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
        yield BatchRunner(front, sampling, assignment).run(jobs, 2 * front.config.args.max_num_seqs)


def _read_manifest(names: list[str]) -> "Manifest | None":
    from omnizoo.batch.manifests import Manifest, is_manifest

    others = [name for name in names if not is_manifest(name)]
    if 0 < len(others) < len(names):
        raise InputError(f"A manifest goes only with other manifests, and {others[0]!r} is none. Run two jobs.")
    return None if others else Manifest(*names)


def _read_assignment(
    arguments: argparse.Namespace, schema: dict[str, Any] | None, manifest: "Manifest | None"
) -> Assignment:
    from omnizoo.batch.inputs import names_media

    listening = flags.read_listening(arguments)
    question = Question(
        prompt=arguments.prompt,
        system=arguments.system,
        schema=schema,
        row_prompts=any(job.prompt for job in manifest or ()) or None,
        confidence=arguments.confidence or None,
        per_page=arguments.per_page or arguments.format == "md" or None,
        markdown=arguments.format == "md" or None,
    )
    asks = question.prompt is not None or question.row_prompts or question.per_page
    if not asks and question != Question():
        raise InputError(
            "--schema, --system and --confidence go with --prompt, or with a manifest's prompts. "
            "In a file of requests, each holds its own."
        )
    if not asks and manifest and not any(job.kind in _HEARD for job in manifest):
        raise InputError("Say what to ask about the manifest's files, with --prompt or in a column named prompt.")
    if not asks and (manifest or all(map(names_media, arguments.input))):
        return Listening(**listening)
    if listening:
        raise InputError(
            "--language, --translate, --initial-prompt and --timestamps go with recordings, and without --prompt."
        )
    return question if asks else None


def _list_jobs(names: list[str], assignment: Assignment, output: Path) -> Iterable[Job]:
    from omnizoo.batch.inputs import BatchFile, MediaFiles
    from omnizoo.batch.output import own_files

    if assignment is None:
        return BatchFile(*names)
    kinds = _HEARD if isinstance(assignment, Listening) else _SEEN if assignment.markdown else KINDS
    files = MediaFiles(names, own_files(output), kinds)
    if skipped := files.describe_skipped():
        console.note(skipped)
    return files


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
    for note in output.notes[:_MOST_NOTES_SHOWN]:
        console.note(f"warning: {note}")
    if (more := len(output.notes) - _MOST_NOTES_SHOWN) > 0:
        console.note(f"warning: and {more:,} more.")
    advice = f" {output.where_errors_are}; --retry-failed redoes them." if progress.failed else ""
    console.note(f"{path}: {progress.answered:,} answered, {progress.failed:,} failed.{advice}")
    if progress.incomplete:
        console.note(
            f"warning: {progress.incomplete:,} of the {progress.answered:,} answers may lack their end, "
            f"as a token limit cut them short or they were looping; {output.where_cuts_are}."
        )
    return _SOME_ROWS_FAILED if progress.failed else 0
