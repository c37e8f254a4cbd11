"""Opening a request's media, and making items of them."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

from omnizoo.fields import refuse_unknown
from omnizoo.media.audio import open_audio
from omnizoo.media.images import open_images
from omnizoo.media.settings import MediaSettings, VideoSettings
from omnizoo.media.source import Source
from omnizoo.media.videos import VideoFile, open_video
from omnizoo.plugin import AnyModality, AudioModality, Family, Options, VideoModality
from omnizoo.prompt.inputs import MediaInput, PromptInput
from omnizoo.prompt.items import ItemsByInput, MediaItem, about
from omnizoo.prompt.layout import Slot
from omnizoo.prompt.limits import Limits
from omnizoo.prompt.options import Layers, check_layers, merged
from omnizoo.prompt.units import Units
from omnizoo.prompt.uuids import Uuids
from omnizoo.types import InputError, Kind


class ItemReader:
    def __init__(
        self, family: Family, engine_options: Mapping[str, Any], limits: Limits, settings: MediaSettings
    ) -> None:
        self.modalities = {modality.kind: modality for modality in family.modalities}
        self.limits = limits
        self._family = family
        self._engine_options = engine_options
        self._settings = settings
        self._units = Units(family, limits)
        self._uuids = Uuids()
        self.check_options([])

    def check_options(self, layers: Layers) -> None:
        check_layers(self._family, [self._engine_options, *layers])

    def options(self, defaults: Options, layers: Layers) -> Options:
        return merged(defaults, [self._engine_options, *layers])

    def layers(self, given: PromptInput) -> Layers:
        """All that a request's options are made of, from the engine's up."""
        return [self._engine_options, *self._units.layers(given), *given.option_layers]

    def read(self, given: PromptInput) -> ItemsByInput:
        if given.is_for_cross_attention and not any(each.is_cross_attended for each in self.modalities.values()):
            raise InputError(
                f"encoder_prompt and decoder_prompt are for encoder-decoder models, and {self._family.name} is none. "
                'Pass "prompt" and "multi_modal_data".'
            )
        check_layers(self._family, layers := self.layers(given))
        settings = self._settings.updated(given.media_io_kwargs)
        self._check_counts(totals := Counter(entry.kind for entry in given.media))
        with_units = {entry for entry in given.media if entry.use_audio}
        counts: Counter[Kind] = Counter()
        items = {}
        for entry in given.media:
            if entry in with_units:
                items[entry] = self._units.read(entry, given, layers, settings, counts)
            else:
                total = None if entry.embedded or with_units else totals[entry.kind]
                items[entry] = self._read(entry, given, layers, settings, counts[entry.kind], total)
            counts.update(item.modality.kind for item in items[entry])
            self._check_counts(counts)
        return items

    def _read(
        self,
        entry: MediaInput,
        given: PromptInput,
        layers: Layers,
        settings: MediaSettings,
        first: int,
        total: int | None,
    ) -> list[MediaItem]:
        """Its items are numbered from `first`, among `total` of their kind if that is known beforehand."""
        modality = self.modalities[entry.kind]
        with about(entry.label(first)):
            keys = modality.options.keys()
            is_low = entry.wants_low_detail and "detail" not in keys
            refuse_unknown("key of this part", entry.options, {*keys, "detail"} if is_low else keys)
            options = merged(modality.options, [*layers, entry.options], first, total)

            def slot(index: int) -> Slot:
                return Slot(self.limits, modality, options, index, entry.label(index))

            if entry.embedded:
                found, width = modality.from_embeddings(entry.payload, options), self._family.decoder.feature_size
                return [slot(i).embedded_item(e.layout, e.features.rows, width) for i, e in enumerate(found, first)]
            sources = enumerate(self._sources(entry, options, settings, given), first)
            return [slot(i).low_detail_item(source) if is_low else slot(i).item(source) for i, source in sources]

    def _sources(
        self, entry: MediaInput, options: Options, settings: MediaSettings, given: PromptInput
    ) -> list[Source[Any, Any]]:
        """One, or in a chat one for each page of a document."""
        if entry.uuid is not None and not isinstance(entry.uuid, str):
            raise InputError(f"a uuid must be a string, not {type(entry.uuid).__name__}.")
        modality, is_chat = self.modalities[entry.kind], bool(given.messages)
        if entry.uuid is None:
            return self._open(modality, entry, options, settings, is_chat)
        sources = None if entry.payload is None else self._open(modality, entry, options, settings, is_chat)
        scope = (entry.uuid, given.cache_salt, entry.kind, getattr(settings, entry.kind), options, entry.pages)
        return self._uuids.named(scope, sources)

    def _open(
        self, modality: AnyModality, entry: MediaInput, options: Options, settings: MediaSettings, is_chat: bool
    ) -> list[Source[Any, Any]]:
        if isinstance(modality, AudioModality):
            sound = open_audio(entry.payload, modality.sample_rate, settings)
            self.limits.check_length(sound.size)
            return [sound]
        if isinstance(modality, VideoModality):
            choose = partial(modality.choose_frames, options=options)
            video = open_video(entry.payload, settings, choose, self.limits.declared["video"].num_frames)
            if isinstance(video, VideoFile) and settings.video != VideoSettings():
                usual = modality.choose_frames(video.clip, modality.options)
                if choose(video.clip) != usual:
                    video.warnings += ("media_io_kwargs chose its frames, in place of the processor options.",)
            return [video]
        return [*open_images(entry.payload, settings, every_page=is_chat, pages=entry.pages)]

    def _check_counts(self, counts: Mapping[Kind, int]) -> None:
        for kind, count in counts.items():
            if kind not in self.modalities:
                taken = " and ".join(self.modalities) or "text only"
                raise InputError(f"{self._family.name} takes no {kind}; it takes {taken}.")
            if (most := self.modalities[kind].max_items) is not None and count > most:
                raise InputError(f"{self._family.name} takes at most {most} {kind}(s) in a request, not {count}.")
            self.limits.check_count(kind, count)
        if (total := sum(counts.values())) > (most := self._settings.limits.max_items):
            raise InputError(f"The request has {total} items, and max_items in media_limits is {most}. Split it.")
