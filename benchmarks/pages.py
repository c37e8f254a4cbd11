"""W7: a model for documents converts real pages, one at a time, each to its own end."""

from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.calls import Call
from benchmarks.entrants import NO_DRAFTS, OURS
from benchmarks.inputs import Inputs
from benchmarks.process import BenchmarkError, EngineProcess
from benchmarks.workloads import PDF_PAGES, SCANNED_PAGES, Figures
from omnizoo import InputError
from omnizoo.media import load_pages

DOCUMENTS = ("2305.03393v1-pg9.pdf", "amt_handbook_sample.pdf", "multi_page.pdf")
_PROMPT = (
    "<|start_of_role|>user<|end_of_role|><image>Convert this page to docling.<|end_of_text|>\n"
    "<|start_of_role|>assistant<|end_of_role|>"
)


@dataclass(frozen=True)
class Page:
    name: str
    as_pdf: Call
    as_scan: Call


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """The work that an engine did on a page, which is not the same in all."""

    page: str
    is_pdf: bool
    num_prompt_tokens: int
    num_new_tokens: int
    is_cut_off: bool
    decode_seconds: float
    opening: str
    """Enough of the answer to see that it is one."""


def read_pages(paths: list[Path], most_tokens: int, folder: Path) -> list[Page]:
    """The first page of each file. A folder stands for the `DOCUMENTS` in it."""
    files = [file for path in paths for file in ([path / name for name in DOCUMENTS] if path.is_dir() else [path])]
    call, pages = Call(prompts=[_PROMPT], num_new_tokens=most_tokens, is_page=True), []
    for index, file in enumerate(files):
        scan = folder / f"page-{index}.png"
        try:
            load_pages(file, 1, dpi=144)[0].save(scan)
        except InputError as error:
            raise BenchmarkError(f"--pages cannot use {file}: {error}") from None
        pages.append(Page(file.stem, replace(call, pdf=str(file.absolute())), replace(call, images=[str(scan)])))
    return pages


def warm_up(engine: EngineProcess, inputs: Inputs) -> None:
    one_tile = {"images": [inputs.image(512)], "processor_options": {"do_image_splitting": False}}
    engine.run(Call(prompts=[_PROMPT], num_new_tokens=4, is_page=True, **one_tile))


def convert(engine: EngineProcess, pages: list[Page]) -> tuple[Figures, list[Conversion]]:
    def seconds_for_all(is_pdf: bool) -> float:
        seconds = 0.0
        for page in pages:
            timed = engine.run(call := page.as_pdf if is_pdf else page.as_scan)
            seconds += timed.seconds
            conversions.append(
                Conversion(
                    page=page.name,
                    is_pdf=is_pdf,
                    num_prompt_tokens=timed.prompt_lengths[0],
                    num_new_tokens=timed.answer_lengths[0],
                    is_cut_off=timed.answer_lengths[0] >= call.num_new_tokens,
                    decode_seconds=timed.end_time - timed.first_token_time,
                    opening=timed.text[:100],
                )
            )
        return seconds

    conversions: list[Conversion] = []
    if engine.entrant.name == NO_DRAFTS:
        seconds_for_all(is_pdf=True)
        return {}, conversions
    scans = seconds_for_all(is_pdf=False)
    # A peer reads no PDF, so its one figure stands in both columns.
    pdfs = seconds_for_all(is_pdf=True) if engine.entrant.name in OURS else scans
    return {PDF_PAGES: pdfs, SCANNED_PAGES: scans}, conversions
