"""A request's media, each with its options and its layout. Nothing is decoded here."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any

import torch

from omnizoo.fields import refuse_unknown
from omnizoo.media.audio import JoinedAudio, open_audio
from omnizoo.media.blobs import is_blob, name_of, open_blob
from omnizoo.media.images import open_images
from omnizoo.media.settings import MediaSettings, VideoSettings
from omnizoo.media.source import Source, digest_of
from omnizoo.media.video_with_audio import VideoWithAudio
from omnizoo.media.videos import VideoFile, open_video
from omnizoo.plugin import AnyModality, AudioModality, Budget, Family, Features, Item, Layout, Options, VideoModality
from omnizoo.prompt.detail import low_detail
from omnizoo.prompt.inputs import MediaInput, PromptInput
from omnizoo.prompt.limits import Limits
from omnizoo.prompt.uuids import Uuids
from omnizoo.types import InputError, Kind

Layers = Sequence[Mapping[str, Any]]

_UNIT_KINDS: tuple[Kind, ...] = ("image", "audio")


@contextmanager
def about(label: str) -> Iterator[None]:
    """Say which request or item an `InputError` concerns."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{label}: {error}") from error.__cause__


@dataclass(frozen=True, kw_only=True, eq=False)
class MediaItem:
    """It has either a `source` to encode or its `features`."""

    label: str
    index: int
    modality: AnyModality
    options: Options
    layout: Layout
    source: Source[Any, Any] | None = None
    features: Features | None = None
    note: str | None = None
    """One more warning."""
    prefix: str = ""
    """What chat writes before its placeholder."""

    @cached_property
    def digest(self) -> bytes:
        if self.features is not None:
            return digest_of(self.features.rows.float().numpy(force=True), "embeddings")
        assert self.source is not None
        with about(self.label):
            return self.source.digest()

    @cached_property
    def key(self) -> bytes:
        """Covers all that decides its features, the adapter aside."""
        details = (self.modality.kind, self.source and self.source.size, self.layout, self.options)
        return hashlib.sha256(self.digest + repr(details).encode()).digest()

    @cached_property
    def public(self) -> Item:
        return Item(
            kind=self.modality.kind,
            index=self.index,
            size=self.source.size if self.source else None,
            layout=self.layout,
            placeholder=self.prefix + self.modality.chat_placeholder(self.index),
        )

    @property
    def warnings(self) -> list[str]:
        found = (*(self.source.warnings if self.source else ()), *self.layout.warnings, self.note)
        return [f"{self.label}: {warning}" for warning in found if warning]


ItemsByInput = dict[MediaInput, list[MediaItem]]


class ItemReader:
    def __init__(
        self, family: Family, engine_options: Mapping[str, Any], limits: Limits, settings: MediaSettings
    ) -> None:
        self.modalities = {modality.kind: modality for modality in family.modalities}
        self._family = family
        self._limits = limits
        self._engine_options = engine_options
        self._settings = settings
        self._uuids = Uuids()
        self.check_options([])

    def check_options(self, layers: Layers) -> None:
        """Refuse an unknown key or a bad value, even where the request has no item that it would reach."""
        declared = [self._family.prompt_format.options, *(modality.options for modality in self.modalities.values())]
        for layer in (self._engine_options, *layers):
            refuse_unknown("processor option", layer, {key for options in declared for key in options.keys()})  # noqa: SIM118
        for options in declared:
            self.options(options, layers)

    def options(self, defaults: Options, layers: Layers, index: int = 0, count: int | None = None) -> Options:
        """The options of the `index`-th of `count` items."""
        own = [_for_item(layer, defaults, index, count) for layer in (self._engine_options, *layers)]
        return defaults.updated(*own)

    def layers(self, given: PromptInput) -> Layers:
        """The request's options, on top of those that the family wants for units if it has any."""
        parts = (part for message in given.messages for part in message.parts)
        has_units = any(isinstance(part, MediaInput) and part.use_audio for part in parts)
        return [self._family.prompt_format.unit_options, *given.option_layers] if has_units else given.option_layers

    def read(self, given: PromptInput) -> ItemsByInput:
        """A video with `use_audio` gives a frame and a sound for each second, in turn."""
        self.check_options(layers := self.layers(given))
        settings = self._settings.updated(given.media_io_kwargs)
        totals = Counter(entry.kind for entry in given.media)
        self._check_counts(totals)
        has_units = any(entry.use_audio for entry in given.media)
        counts: Counter[Kind] = Counter()
        items = {}
        for entry in given.media:
            modality, index = self.modalities[entry.kind], counts[entry.kind]
            name = name_of(entry.payload)
            suffix = f" ({name})" if name else ""
            if entry.use_audio:
                number = [other for other in given.media if other.kind == "video"].index(entry)
                with about(label := f"video {number}{suffix}"):
                    items[entry] = self._units(entry, given, settings, counts, label)
                counts.update(item.modality.kind for item in items[entry])
                continue
            with about(f"{entry.kind} {index}{suffix}"):
                keys = modality.options.keys()
                is_low = entry.wants_low_detail and "detail" not in keys
                refuse_unknown("key of this part", entry.options, {*keys, "detail"} if is_low else keys)
                total = None if entry.embedded or has_units else totals[entry.kind]
                options = self.options(modality.options, [*layers, entry.options], index, total)
                if entry.embedded:
                    items[entry] = self._embedded(modality, entry.payload, options, index)
                else:
                    sources = enumerate(self._sources(entry, options, settings, given), index)
                    lay_out = self._at_low_detail if is_low else self._laid_out
                    items[entry] = [lay_out(modality, s, options, i, f"{entry.kind} {i}{suffix}") for i, s in sources]
            counts[entry.kind] += len(items[entry])
            self._check_counts(counts)
        return items

    def join(self, members: Sequence[MediaItem]) -> MediaItem:
        """Several sounds as one item."""
        first = members[0]
        label = f"{first.modality.kind} {first.index} to {members[-1].index}, joined"
        sources = [member.source for member in members if member.source and member.modality.kind == "audio"]
        with about(label):
            if len(sources) != len(members):
                raise InputError("only sounds can be joined, not precomputed embeddings.")
            return self._laid_out(first.modality, JoinedAudio(sources), first.options, first.index, label)

    def within(self, item: MediaItem, max_rows: int) -> MediaItem:
        assert item.source is not None
        return self._laid_out(item.modality, item.source, item.options, item.index, item.label, max_rows)

    def _units(
        self, entry: MediaInput, given: PromptInput, settings: MediaSettings, counts: Counter[Kind], label: str
    ) -> list[MediaItem]:
        """`counts` has the items before it."""
        name, prefix = self._family.name, self._family.prompt_format.unit_prefix
        images, sounds = self.modalities.get("image"), self.modalities.get("audio")
        if prefix is None or images is None or not isinstance(sounds, AudioModality):
            cause = "has no format for a video with its sound" if sounds else "takes no audio"
            raise InputError(f"{name} {cause}. Leave out use_audio.")
        if entry.uuid is not None:
            raise InputError("use_audio takes no uuid. Leave it out; the file is cached by its content.")
        refuse_unknown("key of this part", entry.options, {"use_audio", *images.options.keys(), *sounds.options.keys()})
        self._check_counts(counts + Counter(_UNIT_KINDS))
        if not is_blob(entry.payload):
            raise InputError("use_audio needs a video file, as a path, URL or bytes. Frames alone have no sound.")
        clip, layers = VideoWithAudio(open_blob(entry.payload, settings.limits), sounds.sample_rate), self.layers(given)
        if settings.video != VideoSettings():
            clip.warnings.append("use_audio takes one frame a second, whatever media_io_kwargs says.")

        def item(modality: AnyModality, source: Source[Any, Any], second: int) -> MediaItem:
            index = counts[modality.kind] + second
            options = self.options(modality.options, [*layers, entry.options], index)
            return self._laid_out(modality, source, options, index, label)

        later = given.media[given.media.index(entry) + 1 :]
        count = min(clip.num_seconds, self._room_for_units(counts, later))
        # Sounds that a family joins must meet at whole seconds.
        parts = next((message.parts for message in given.messages if entry in message.parts), ())
        fill_last = any(other in parts and (other.kind == "audio" or other.use_audio) for other in later)
        items: list[MediaItem] = []
        rows = 0
        for second, (frame, sound) in enumerate(clip.cut(count, fill_last=fill_last)):
            self._limits.check_length(sound.size)
            frame.warnings = () if second else tuple(clip.warnings)
            items += [replace(item(images, frame, second), prefix=prefix), item(sounds, sound, second)]
            if (rows := rows + sum(each.layout.num_rows for each in items[-2:])) > self._family.decoder.context_length:
                return items  # too many already; fitting cuts them down, and says so
        if count < clip.num_seconds:
            note = (
                f"only its first {count} s were taken. Each is an image and an audio, and limit_mm_per_prompt or "
                "max_items in media_limits allows no more."
            )
            items[0] = replace(items[0], note=note)
        return items

    def _room_for_units(self, counts: Counter[Kind], later: Sequence[MediaInput]) -> int:
        """Leaves one item for each part still to come, or one unit."""
        taken = counts + Counter[Kind](k for e in later for k in (_UNIT_KINDS if e.use_audio else (e.kind,)))
        room = [(self._settings.limits.max_items - taken.total()) // 2]
        for kind in _UNIT_KINDS:
            limits = (self.modalities[kind].max_items, self._limits.declared[kind].count)
            room += [most - taken[kind] for most in limits if most is not None]
        return max(min(room), 1)

    def _sources(
        self, entry: MediaInput, options: Options, settings: MediaSettings, given: PromptInput
    ) -> list[Source[Any, Any]]:
        """One, or in a chat one for each page of a document."""
        if entry.uuid is not None and not isinstance(entry.uuid, str):
            raise InputError(f"a uuid must be a string, not {type(entry.uuid).__name__}.")
        modality, is_chat = self.modalities[entry.kind], bool(given.messages)
        if entry.uuid is None:
            return self._open(modality, entry.payload, options, settings, is_chat)
        sources = None if entry.payload is None else self._open(modality, entry.payload, options, settings, is_chat)
        scope = (entry.uuid, given.cache_salt, entry.kind, getattr(settings, entry.kind), options)
        return self._uuids.named(scope, sources)

    def _open(
        self, modality: AnyModality, payload: Any, options: Options, settings: MediaSettings, is_chat: bool
    ) -> list[Source[Any, Any]]:
        if isinstance(modality, AudioModality):
            sound = open_audio(payload, modality.sample_rate, settings.limits)
            self._limits.check_length(sound.size)
            return [sound]
        if isinstance(modality, VideoModality):
            choose = partial(modality.choose_frames, options=options)
            video = open_video(payload, settings, choose, self._limits.declared["video"].num_frames)
            if isinstance(video, VideoFile) and settings.video != VideoSettings():
                usual = modality.choose_frames(video.clip, modality.options)
                if choose(video.clip) != usual:
                    video.warnings += ("media_io_kwargs chose its frames, in place of the processor options.",)
            return [video]
        return [*open_images(payload, settings, every_page=is_chat)]

    def _laid_out(
        self,
        modality: AnyModality,
        source: Source[Any, Any],
        options: Options,
        index: int,
        label: str,
        max_rows: int | None = None,
    ) -> MediaItem:
        layout = self._limits.layout(modality, source.size, options, max_rows)
        if isinstance(modality, VideoModality) and (use := modality.frame_use(layout)):
            source = source.narrowed(use)
        return MediaItem(label=label, index=index, modality=modality, options=options, layout=layout, source=source)

    def _at_low_detail(
        self, modality: AnyModality, source: Source[Any, Any], options: Options, index: int, label: str
    ) -> MediaItem:
        budget = low_detail(modality, source.size, options)
        item = self._laid_out(modality, source, options, index, label, budget.max_rows)
        if item.layout != modality.layout(source.size, options, budget):  # the engine's limits took it further
            return item
        unasked = modality.layout(source.size, options, Budget()).warnings
        return replace(item, layout=replace(item.layout, warnings=unasked))

    def _embedded(self, modality: AnyModality, data: Any, options: Options, first: int) -> list[MediaItem]:
        items = []
        for index, item in enumerate(modality.from_embeddings(data, options), first):
            rows, expected = item.features.rows, [item.layout.num_rows, self._family.decoder.feature_size]
            if list(rows.shape) != expected:
                raise InputError(
                    f"the embeddings of item {index} have the shape {list(rows.shape)}, but this model needs "
                    f"{expected}. Floats in a 3-D tensor, or in a list of 2-D ones, are read as embeddings; "
                    "pass raw media as NumPy arrays."
                )
            if not torch.isfinite(rows).all():
                raise InputError(f"the embeddings of item {index} hold NaN or infinity.")
            features = Features(rows=rows.clone())
            label = f"{modality.kind} {index}"
            items.append(
                MediaItem(
                    label=label, index=index, modality=modality, options=options, layout=item.layout, features=features
                )
            )
        return items

    def _check_counts(self, counts: Mapping[Kind, int]) -> None:
        for kind, count in counts.items():
            if kind not in self.modalities:
                taken = " and ".join(self.modalities) or "text only"
                raise InputError(f"{self._family.name} takes no {kind}; it takes {taken}.")
            if (most := self.modalities[kind].max_items) is not None and count > most:
                raise InputError(f"{self._family.name} takes at most {most} {kind}(s) in a request, not {count}.")
            self._limits.check_count(kind, count)
        if (total := sum(counts.values())) > (most := self._settings.limits.max_items):
            raise InputError(f"The request has {total} items, and max_items in media_limits is {most}. Split it.")


def _for_item(layer: Mapping[str, Any], options: Options, index: int, count: int | None) -> dict[str, Any]:
    own = dict(layer)
    for field in fields(options):
        name, values = field.name, layer.get(field.name)
        if field.metadata.get("per_item") and isinstance(values, list | tuple):
            if index >= len(values) or count not in (None, len(values)):
                raise InputError(
                    f"{name} lists {len(values)} value(s) for {count or index + 1} item(s). Give one each."
                )
            own[name] = values[index]
    return own
