"""Jobs for files into jobs for their pages."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from omnizoo.batch.records import Job
from omnizoo.batch.scratch import JobList
from omnizoo.engine_args import EngineArgs
from omnizoo.media.images import chosen_pages
from omnizoo.media.settings import MediaSettings
from omnizoo.types import InputError


def by_page(files: Iterable[Job], args: EngineArgs, takes_clips: bool) -> JobList:
    """A clip stays one job, without a page. So does a file whose pages cannot be counted, which fails."""
    jobs, settings = JobList(), MediaSettings.of_engine(args.media_io_kwargs, args.media_limits)
    for file in files:
        if file.error or (file.kind != "image" and takes_clips):
            jobs.add(file)
            continue
        try:
            pages, warning = chosen_pages(Path(file.path or ""), settings)
            for page in pages:
                jobs.add(replace(file, page=page, warning=warning and f"document: {warning}"))
                warning = None  # once for a file
        except InputError as error:
            jobs.add(replace(file, error=f"Its pages cannot be listed: {error}"))
    return jobs
