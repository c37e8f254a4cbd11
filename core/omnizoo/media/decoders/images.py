"""A reader for each family of image files. Any of them may run in a worker process."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import JpegImagePlugin, PngImagePlugin
from PIL.ExifTags import Base as Tag
from PIL.Image import Image

from omnizoo.media.blobs import Blob
from omnizoo.media.decoders.appearance import as_seen, bytes_for_each_pixel, pixels_of, upright_size
from omnizoo.media.page_selection import select_pages
from omnizoo.media.settings import ImageSettings
from omnizoo.types import ImageSize, InputError

_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
# A closed list, since some of Pillow's other plugins start programs.
_PILLOW_FORMATS = ("WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TIFF_PREVIEW_OR_MASK = 0b101
_ROUTINE_BYTES, _ROUTINE_PIXELS, _ROUTINE_SCANS = 1 << 25, 1 << 26, 64
_POINTS_PER_INCH = 72
_HEIF_PIXEL_BYTES, _PDF_PIXEL_BYTES = 12, 12
_MOST_CHARACTERS = 20_000


class Page(NamedTuple):
    """One picture in a file: where the decoder finds it, and its upright size."""

    frame: int
    size: ImageSize
    pixel_bytes: int
    """What decoding it holds for each pixel."""


class Contents(NamedTuple):
    pages: list[Page]
    warnings: tuple[str | None, ...] = ()
    is_document: bool = False
    """Of a format that has pages, to which the setting `pages` has been applied."""


def _page_of(image: Image, frame: int) -> Page:
    return Page(frame, upright_size(image), bytes_for_each_pixel(image))


def only_first_frame(image: Image) -> str | None:
    # The further pictures in a camera's JPEG are previews, depth maps and gain maps.
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return None
    return "only the first of its frames is used. Pass an animation as a video, or each frame as an image."


@dataclass(frozen=True)
class ImageReader(ABC):
    blob: Blob
    settings: ImageSettings

    @abstractmethod
    def contents(self, every_page: bool) -> Contents: ...

    @abstractmethod
    def picture(self, frame: int) -> Image: ...

    def count_pages(self) -> int | None:
        """None for a format that has no pages."""
        return None

    def pixels(self, frame: int) -> NDArray[np.uint8]:
        """The picture in the form that leaves a worker most cheaply."""
        return pixels_of(self.picture(frame))

    def is_routine(self, size: ImageSize | None = None) -> bool:
        """Whether its header, or with `size` its pixels, can be read in this process: surely and soon."""
        return False

    def _chosen(self, count: int, page_at: Callable[[int], Page], every_page: bool) -> Contents:
        numbers, warning = select_pages(self.settings.pages, count)
        finding = f"{len(numbers)} {'pages' if self.settings.pages is None else 'chosen pages'}"
        if every_page:
            self.blob.limits.require("max_items", len(numbers), f"it has {finding}", "Choose fewer with pages")
        is_cut = len(numbers) > 1 and not every_page
        cut = f"only the first of its {finding} is used. A chat message or load_pages takes them all."
        pages = [page_at(number - 1) for number in (numbers[:1] if is_cut else numbers)]
        return Contents(pages, (warning, cut if is_cut else None), is_document=True)


def reader_for(blob: Blob, settings: ImageSettings) -> ImageReader:
    with blob.open() as file:
        start = file.read(1024)
    brands = start[8 : int.from_bytes(start[:4])] if start[4:8] == b"ftyp" else b""
    if start.startswith((_JPEG, _PNG)):
        return _JpegOrPng(blob, settings)
    if any(brand in brands for brand in _HEIF_BRANDS) and b"avif" not in brands and b"avis" not in brands:
        return _Heif(blob, settings)
    return (Pdf if b"%PDF-" in start else _OtherPillow)(blob, settings)


class _Pillow(ImageReader):
    @abstractmethod
    def _opened(self) -> AbstractContextManager[Image]: ...

    def contents(self, every_page: bool) -> Contents:
        with self._opened() as image:
            if image.format != "TIFF":
                self.blob.limits.require_pixels(*image.size)
                return Contents([_page_of(image, 0)], (only_first_frame(image),))
            pages = self._tiff_pages(image)
        return self._chosen(len(pages), pages.__getitem__, every_page)

    def count_pages(self) -> int | None:
        with self._opened() as image:
            return len(self._tiff_pages(image)) if image.format == "TIFF" else None

    def picture(self, frame: int) -> Image:
        with self._opened() as image:
            if frame:
                image.seek(frame)
            return as_seen(image, self.settings, consume=True)

    def _tiff_pages(self, image: Any) -> list[Page]:
        first, pages = _page_of(image, 0), []
        for frame in itertools.count():
            try:
                image.seek(frame)
            except EOFError:
                break
            if not image.tag_v2.get(Tag.NewSubfileType, 0) & _TIFF_PREVIEW_OR_MASK:
                pages.append(_page_of(image, frame))
        return pages or [first]


class _JpegOrPng(_Pillow):
    @contextmanager
    def _opened(self) -> Iterator[Image]:
        # `PIL.Image.open` would apply Pillow's pixel limit, a global that belongs to the host program.
        with self.blob.open() as file:
            is_png = file.read(len(_PNG)) == _PNG
            file.seek(0)
            yield PngImagePlugin.PngImageFile(file) if is_png else JpegImagePlugin.JpegImageFile(file)

    def is_routine(self, size: ImageSize | None = None) -> bool:
        if self.blob.num_bytes > _ROUTINE_BYTES or size is None:
            return self.blob.num_bytes <= _ROUTINE_BYTES
        with self.blob.open() as file:  # each scan of a JPEG is a pass over all its pixels
            chunks = iter(partial(file.read, 1 << 20), b"") if file.read(len(_JPEG)) == _JPEG else ()
            scans = sum(chunk.count(b"\xff\xda") for chunk in chunks)
        return size.width * size.height <= _ROUTINE_PIXELS and scans <= _ROUTINE_SCANS


class _OtherPillow(_Pillow):
    @contextmanager
    def _opened(self) -> Iterator[Image]:
        # This is a worker, so the global is ours. Pillow refuses at twice its value.
        before, PIL.Image.MAX_IMAGE_PIXELS = PIL.Image.MAX_IMAGE_PIXELS, math.ceil(self.blob.limits.max_pixels / 2)
        PIL.Image.init()
        try:
            with self.blob.open() as file:
                yield PIL.Image.open(file, formats=[name for name in _PILLOW_FORMATS if name in PIL.Image.OPEN])
        except PIL.Image.DecompressionBombError:
            self.blob.limits.require("max_pixels", math.inf, "it has too many pixels")
        except PIL.UnidentifiedImageError:
            raise InputError(self._what_it_is_instead()) from None
        finally:
            PIL.Image.MAX_IMAGE_PIXELS = before

    def _what_it_is_instead(self) -> str:
        with self.blob.open() as file:
            start = file.read(1024).lower()
        if b"<html" in start or b"<!doctype html" in start:
            return "it is a web page, not an image. Use the address of the image itself."
        if b"<svg" in start:
            return "it is an SVG drawing, not an image of pixels. Export it as PNG or PDF."
        return "it is not an image in a known format (JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF, HEIC or PDF), or damaged."


class _Heif(ImageReader):
    """libheif turns the picture as the container says. The EXIF orientation only repeats that."""

    def contents(self, every_page: bool) -> Contents:
        file = self._opened()
        warning = f"only the main one of its {len(file)} pictures is used." if len(file) > 1 else None
        size = ImageSize(width=file.size[0], height=file.size[1])
        return Contents([Page(file.primary_index, size, _HEIF_PIXEL_BYTES)], (warning,))

    def picture(self, frame: int) -> Image:
        return as_seen(self._opened()[frame].to_pillow(), self.settings, is_upright=True, consume=True)

    def _opened(self) -> Any:
        import pillow_heif

        with self.blob.open() as file:
            return pillow_heif.open_heif(file)


class Pdf(ImageReader):
    """pdfium is not thread-safe, and a worker has one thread."""

    def contents(self, every_page: bool) -> Contents:
        with self._opened() as document:
            return self._chosen(len(document), partial(self._page, document), every_page)

    def count_pages(self) -> int:
        with self._opened() as document:
            return len(document)

    def text_layer(self, frame: int) -> str:
        with self._opened() as document:
            page = document[frame].get_textpage()
            text: str = page.get_text_range(count=min(page.count_chars(), _MOST_CHARACTERS))
        return text.replace("\ufffe", "")  # pdfium's mark for a hyphen that ends a line

    def picture(self, frame: int) -> Image:
        with self._opened() as document:
            document.init_forms()  # or filled-in fields stay blank
            bitmap = document[frame].render(scale=self.settings.dpi / _POINTS_PER_INCH)
            return as_seen(bitmap.to_pil(), self.settings, is_upright=True)

    def _page(self, document: Any, frame: int) -> Page:
        scale = self.settings.dpi / _POINTS_PER_INCH
        width, height = (math.ceil(points * scale) for points in document.get_page_size(frame))
        finding = f"its page {frame + 1} has {width}x{height} pixels at dpi={self.settings.dpi:g} (media_io_kwargs)"
        self.blob.limits.require("max_pixels", width * height, finding)
        return Page(frame, ImageSize(width=width, height=height), _PDF_PIXEL_BYTES)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        import pypdfium2

        with self.blob.open() as file:
            try:
                document = pypdfium2.PdfDocument(file)
            except pypdfium2.PdfiumError as error:
                if "password" in str(error).lower():
                    raise InputError("the PDF needs a password. Save a copy without one.") from None
                raise
            try:
                yield document
            finally:
                document.close()
