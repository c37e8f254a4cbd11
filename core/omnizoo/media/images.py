"""Pictures, upright and in RGB."""

import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import PIL.Image
from PIL import GifImagePlugin
from PIL.Image import Image

from omnizoo.media.arrays import is_array, picture_of
from omnizoo.media.blobs import is_blob, open_blob
from omnizoo.media.decoders.appearance import as_seen, bytes_for_each_pixel, pixels_of, upright_size
from omnizoo.media.decoders.images import ImageReader, Page, Pdf, only_first_frame, reader_for
from omnizoo.media.decoders.worker import decoding, run_in_worker
from omnizoo.media.page_selection import Selection, select_pages
from omnizoo.media.settings import ImageSettings, MediaSettings
from omnizoo.media.source import Source, digest_of, require_same
from omnizoo.types import ImageSize, InputError

# Pillow reads lazily, and threads that share an image or its file would share the position. Images are not hashable.
_NUM_LOCKS = 61
_IMAGE_LOCKS, _FILE_LOCKS = ([threading.Lock() for _ in range(_NUM_LOCKS)] for _ in range(2))
# The converted copies of given images, by digest, from when they are hashed until they are used. They need no second
# conversion, and no second hash, since nobody else can change them. Those that find no room save memory instead.
_copies = weakref.WeakValueDictionary[bytes, Image]()
_MOST_COPIES, _MOST_SMALL_PIXELS = 32, 32 << 20
_TEXT_SECONDS = 2.0


def load_image(source: Any) -> Image:
    """An upright RGB picture from a path, URL, data URL, bytes, file object, PIL image or array.

    Of several pages or frames it is the first, with a warning.
    """
    [image] = open_images(source, MediaSettings(), every_page=False)
    for warning in image.warnings:
        warnings.warn(f"image: {warning}", stacklevel=2)
    return image.load()


def load_pages(source: Any, pages: int | str | None = None, *, dpi: float = ImageSettings.dpi) -> list[Image]:
    """The pages of a PDF or TIFF as pictures: all, or those such as "2-5,8". Any other image is one page."""
    images = open_images(source, MediaSettings(image=ImageSettings(dpi=dpi)), every_page=True, pages=pages)
    for warning in images[0].warnings:
        warnings.warn(f"document: {warning}", stacklevel=2)
    return [image.load() for image in images]


def chosen_pages(source: Any, settings: MediaSettings) -> Selection:
    """Those that the settings choose in a file, however many. Nothing is decoded."""
    reader = _reader_of(source, settings)
    count = None if reader.is_routine() else reader.blob.in_worker(reader.count_pages)
    return Selection([1]) if count is None else select_pages(settings.image.pages, count)


def open_images(
    source: Any, settings: MediaSettings, *, every_page: bool, pages: Any = None
) -> list[Source[Image, ImageSize]]:
    """One picture, or with `every_page` one for each chosen page of a PDF or TIFF. No pixels are decoded yet.

    `pages` replaces the setting of that name. Being meant for this very source, it applies to a plain picture too.
    """
    if pages is not None:
        settings = replace(settings, image=replace(settings.image, pages=pages))
    if is_array(source):
        source = picture_of(source, settings.limits)
    if isinstance(source, Image):
        with _using(source):
            if not _is_untouched_tiff(source):
                return [_as_only_page(_GivenImage(source, settings), pages)]
            reader = _reader_of(getattr(source, "fp", None), settings)
    elif is_blob(source):
        reader = _reader_of(source, settings)
    else:
        raise InputError(f"an image must be a path, URL, bytes, PIL image or array, not {type(source).__name__}.")
    if reader.is_routine():
        with decoding("the image"):
            contents = reader.contents(every_page)
    else:
        contents = reader.blob.in_worker(reader.contents, every_page)
    found = tuple(filter(None, contents.warnings))
    images: list[Source[Image, ImageSize]] = [
        _ImageInFile(reader, page, () if index else found) for index, page in enumerate(contents.pages)
    ]
    return images if contents.is_document else [_as_only_page(images[0], pages)]


def _reader_of(source: Any, settings: MediaSettings) -> ImageReader:
    return reader_for(open_blob(source, settings.limits, settings.room, "max_image_bytes"), settings.image)


def _as_only_page(image: Source[Image, ImageSize], pages: Any) -> Source[Image, ImageSize]:
    if pages is not None and (warning := select_pages(pages, 1).warning):
        image.warnings += (warning,)
    return image


class _GivenImage(Source[Image, ImageSize]):
    def __init__(self, image: Image, settings: MediaSettings) -> None:
        self._image, self._settings, self._room = image, settings.image, settings.room
        self._copy: Image | None = None  # keeps its entry in `_copies` alive
        self.size = upright_size(image)
        settings.limits.require_pixels(self.size.width, self.size.height)
        self.loading_bytes = self.hashing_bytes = self.size.width * self.size.height * bytes_for_each_pixel(image)
        if image.tell() == 0 and (warning := _further_frames(image)):  # any other frame is the user's choice
            self.warnings = (warning,)

    def digest(self) -> bytes:
        digest = digest_of(pixels_of(image := self.load()))
        most = max(_MOST_COPIES, _MOST_SMALL_PIXELS // (image.width * image.height))
        if len(_copies) < most and self._reserve_for(image):
            self._copy = _copies.setdefault(digest, image)
        return digest

    def load_unchanged(self, digest: bytes) -> Image:
        image, self._copy = _copies.pop(digest, None), None
        if image is None:
            require_same(digest_of(pixels_of(image := self.load())), digest)
        return image

    def load(self) -> Image:
        with _using(self._image):
            if getattr(self._image, "tile", None) and not getattr(self._image, "fp", None):
                raise InputError("its file was closed before it was read. Call .load() first, or pass the path.")
            return _of_size(as_seen(self._image, self._settings), self.size)

    def _reserve_for(self, copy: Image) -> bool:
        if claim := self._room and self._room.claim_now(4 * copy.width * copy.height):
            weakref.finalize(copy, claim.release)
        return self._room is None or claim is not None


class _ImageInFile(Source[Image, ImageSize]):
    def __init__(self, reader: ImageReader, page: Page, warnings: tuple[str, ...]) -> None:
        reader.blob.limits.require_pixels(page.size.width, page.size.height)
        self._reader, self._frame, self.size = reader, page.frame, page.size
        self.warnings = warnings
        self.loading_bytes = page.size.width * page.size.height * page.pixel_bytes

    def digest(self) -> bytes:
        settings = replace(self._reader.settings, pages=None)  # a page is the same however it was chosen
        return digest_of("image file", self._reader.blob.digest(), self._frame, settings)

    def text_layer(self) -> str:
        if isinstance(reader := self._reader, Pdf):
            seconds = min(reader.blob.limits.max_decode_seconds, _TEXT_SECONDS)
            with suppress(InputError):
                return run_in_worker(reader.text_layer, self._frame, seconds=seconds, small=True)
        return ""

    def load(self) -> Image:
        reader = self._reader
        if reader.is_routine(self.size):
            with decoding("the image"):
                image = reader.picture(self._frame)
        else:
            image = PIL.Image.fromarray(reader.blob.in_worker(reader.pixels, self._frame))
        reader.blob.require_unchanged()
        return _of_size(image, self.size)


def _is_untouched_tiff(image: Any) -> bool:
    """Then it stands for its whole file, with every page."""
    return bool(image.format == "TIFF" and image.tell() == 0 and image.tile and image.fp)


def _further_frames(image: Image) -> str | None:
    with suppress(AttributeError, OSError, ValueError):  # its file is closed
        if image.format != "GIF":
            return only_first_frame(image)
        # Asking the GIF itself would rewind it, and undo what the user has drawn on it.
        file = vars(image)["_fp"]
        position = file.tell()
        try:
            file.seek(0)
            return only_first_frame(GifImagePlugin.GifImageFile(file))
        finally:
            file.seek(position)
    return None


def _of_size(image: Image, size: ImageSize) -> Image:
    if image.size != (size.width, size.height):
        raise InputError(
            f"it was announced as {size.width}x{size.height}, but has {image.width}x{image.height} pixels. "
            "It is damaged, or changed while its request was waiting."
        )
    return image


@contextmanager
def _using(image: Image) -> Iterator[None]:
    file = getattr(image, "fp", None) or image
    with _IMAGE_LOCKS[id(image) % _NUM_LOCKS], _FILE_LOCKS[id(file) % _NUM_LOCKS], decoding("the image"):
        yield
