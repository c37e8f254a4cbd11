"""`use_audio`: a video file becomes units, each a frame as an image and then its second of sound.

Past the reader they are ordinary items. A family takes them by giving its `PromptFormat` a `unit_prefix`.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from omnizoo.fields import refuse_unknown
from omnizoo.media.blobs import is_blob, open_blob
from omnizoo.media.settings import MediaSettings, VideoSettings
from omnizoo.media.source import Source
from omnizoo.media.video_with_audio import VideoWithAudio
from omnizoo.plugin import AudioModality, Family
from omnizoo.prompt.inputs import MediaInput, PromptInput
from omnizoo.prompt.items import MediaItem, about, num_rows
from omnizoo.prompt.layout import Slot
from omnizoo.prompt.limits import Limits
from omnizoo.prompt.options import Layers, merged
from omnizoo.types import InputError, Kind

_KINDS: tuple[Kind, ...] = ("image", "audio")


class Units:
    def __init__(self, family: Family, limits: Limits) -> None:
        self._family, self._limits = family, limits
        self._modalities = {modality.kind: modality for modality in family.modalities}

    def layers(self, given: PromptInput) -> Layers:
        """The options that the family wants for a request with units."""
        parts = (part for message in given.messages for part in message.parts)
        has_units = any(isinstance(part, MediaInput) and part.use_audio for part in parts)
        return [self._family.prompt_format.unit_options] if has_units else []

    def read(
        self, entry: MediaInput, given: PromptInput, layers: Layers, settings: MediaSettings, counts: Counter[Kind]
    ) -> list[MediaItem]:
        """`counts` has the items before it."""
        label = entry.label([other for other in given.media if other.kind == "video"].index(entry))
        later = given.media[given.media.index(entry) + 1 :]
        # Sounds that a family joins must meet at whole seconds.
        parts = next((message.parts for message in given.messages if entry in message.parts), ())
        fill_last = any(other in parts and (other.kind == "audio" or other.use_audio) for other in later)

        def item(kind: Kind, source: Source[Any, Any], second: int) -> MediaItem:
            modality, index = self._modalities[kind], counts[kind] + second
            options = merged(modality.options, [*layers, entry.options], index)
            return Slot(self._limits, modality, options, index, label).item(source)

        with about(label):
            clip, prefix = self._open(entry, settings), self._family.prompt_format.unit_prefix or ""
            count = min(clip.num_seconds, self._room(counts, later, settings.limits.max_items))
            items: list[MediaItem] = []
            rows, note = 0, None
            for second, (frame, sound) in enumerate(clip.cut(count, fill_last=fill_last)):
                self._limits.check_length(sound.size)
                frame.warnings = () if second else tuple(clip.warnings)
                items += [replace(item("image", frame, second), prefix=prefix), item("audio", sound, second)]
                if (rows := rows + num_rows(items[-2:])) > self._family.decoder.context_length:
                    break  # too many already; fitting cuts them down, and says so
        if count < clip.num_seconds and rows <= self._family.decoder.context_length:
            note = (
                f"only its first {count} s were taken. Each is an image and an audio, and limit_mm_per_prompt or "
                "max_items in media_limits allows no more."
            )
        return [replace(items[0], note=note, shrink=_first_units), *items[1:]]

    def _open(self, entry: MediaInput, settings: MediaSettings) -> VideoWithAudio:
        images, sounds = map(self._modalities.get, _KINDS)
        if self._family.prompt_format.unit_prefix is None or images is None or not isinstance(sounds, AudioModality):
            cause = "has no format for a video with its sound" if sounds else "takes no audio"
            raise InputError(f"{self._family.name} {cause}. Leave out use_audio.")
        if entry.uuid is not None:
            raise InputError("use_audio takes no uuid. Leave it out; the file is cached by its content.")
        refuse_unknown("key of this part", entry.options, {"use_audio", *images.options.keys(), *sounds.options.keys()})
        if not is_blob(entry.payload):
            raise InputError("use_audio needs a video file, as a path, URL or bytes. Frames alone have no sound.")
        clip = VideoWithAudio(open_blob(entry.payload, settings.limits, settings.room), sounds.sample_rate)
        if settings.video != VideoSettings():
            clip.warnings.append("use_audio takes one frame a second, whatever media_io_kwargs says.")
        return clip

    def _room(self, counts: Counter[Kind], later: Sequence[MediaInput], max_items: int) -> int:
        """In units. Leaves one item for each part still to come, or one unit."""
        taken = counts + Counter[Kind](kind for e in later for kind in (_KINDS if e.use_audio else (e.kind,)))
        room = [(max_items - taken.total()) // 2]
        for kind in _KINDS:
            limits = (self._modalities[kind].max_items, self._limits.declared[kind].count)
            room += [most - taken[kind] for most in limits if most is not None]
        return max(min(room), 1)


def _first_units(items: list[MediaItem], max_rows: int, max_model_len: int) -> list[MediaItem]:
    """The first units that `max_rows` holds, and one at least. Speech cannot be thinned out as frames can."""
    count = max(max_rows // num_rows(items[:2]), 1)
    if 2 * count >= len(items):
        return items
    note = (
        f"only its first {count} s fit max_model_len={max_model_len}, and the rest was left out. "
        "Raise that, or pass the clip in parts."
    )
    return [replace(items[0], note=note), *items[1 : 2 * count]]
