"""Following a recording: each window starts where the last whole segment of the one before it ends."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from omnizoo.plugin import Attempt, Passage, Recording, Segment, Transcriber, TranscriptionTask
from omnizoo_whisper.rules import Suppression, Transcript
from omnizoo_whisper.vocabulary import Vocabulary

_POOR_LOGPROB = -1.0
_SURELY_NO_SPEECH, _PROBABLY_NO_SPEECH = 0.9, 0.6
_TAIL_SECONDS = 1.0
_MOST_TRUSTED_TEMPERATURE = 0.5


class _Stretch(NamedTuple):
    """A segment, with its bounds in samples from the window's start."""

    start: int
    stop: int
    tokens: Sequence[int]


class WhisperTranscriber(Transcriber):
    gives_timestamps = takes_prompt = True

    def __init__(self, words: Vocabulary, settings: Mapping[str, Any], window_samples: int, num_positions: int) -> None:
        """`settings` are those of generation. A timestamp counts the encoder's positions."""
        self._words, self._window, self._tick = words, window_samples, window_samples // num_positions
        self._settings, self.translates = settings, settings["is_multilingual"]
        self.suppression = Suppression(
            words, settings.get("suppress_tokens") or (), settings.get("begin_suppress_tokens") or (), self.translates
        )
        latest_start = settings.get("max_initial_timestamp_index", 50)
        self._timed = Transcript(words, self.suppression, num_positions if latest_start is None else latest_start)
        self._untimed = Transcript(words, self.suppression, None)

    @property
    def languages(self) -> Collection[str]:
        return self._words.languages if self.translates else ["en"]

    @property
    def default_language(self) -> str | None:
        """A model that was tuned for one language names it, and may no longer detect it."""
        if not self.translates:
            return "en"
        if named := self._settings.get("language"):
            return str(named).strip("<|>")
        forced = dict(self._settings.get("forced_decoder_ids") or ()).get(1)
        return next((code for code, token in self._words.languages.items() if token == forced), None)

    def transcribe(self, recording: Recording, task: TranscriptionTask) -> Iterator[Passage]:
        words, language = self._words, task.language
        is_timed = task.timestamps or recording.num_samples > self._window
        most = max(recording.max_model_len // 2 - 1, 1)
        hints, warnings = self._hints(task.prompt, most)
        start, earlier = 0, list[int]()
        while start < recording.num_samples:
            length = len(recording.move_to(start, start + self._window))
            # Whisper must start its first segment at once, so after a long wait it is early, or misses the words.
            passage = Passage(stop=start + ((lead := recording.steady_lead()) or length))
            if not lead:
                heard = language or self._detect(recording)
                context = hints + earlier[max(len(hints) + len(earlier) - most, 0) :]
                prompt = self._prompt(context, heard, task.translates, is_timed)
                _, no_speech = recording.choose([words.start], [words.no_speech])
                is_blip = length < _TAIL_SECONDS * recording.sample_rate and no_speech > _SURELY_NO_SPEECH
                attempt = None if is_blip else self._listen(recording, prompt, task.temperatures, is_timed, no_speech)
                if attempt:
                    language, passage = heard, self._passage(attempt, start, length, recording, no_speech)
                    written = [token for segment in passage.segments for token in segment.token_ids]
                    # A window that went wrong would lead the next astray.
                    is_trusted = attempt.temperature <= _MOST_TRUSTED_TEMPERATURE and not attempt.loops
                    earlier = (earlier + written)[-most:] if is_trusted else []
            yield replace(passage, language=language, warnings=[*warnings, *passage.warnings])
            start, warnings = passage.stop, []

    def _hints(self, prompt: str, most: int) -> tuple[list[int], list[str]]:
        """The user's prompt, which leads the text before each window, and warnings."""
        tokens = self._words.encode(f" {prompt}") if prompt else []
        warning = f"The prompt has {len(tokens)} tokens, and only its last {most} are used. Shorten it."
        return tokens[-most:], [warning] if len(tokens) > most else []

    def _detect(self, recording: Recording) -> str:
        codes = {token: code for code, token in self._words.languages.items()}
        return codes[recording.choose([self._words.start], list(codes))[0]]

    def _prompt(self, context: list[int], language: str, translates: bool, is_timed: bool) -> list[int]:
        words = self._words
        prompt = [words.earlier_text, *context, words.start] if context else [words.start]
        if self.translates:
            prompt += [words.languages[language], words.translate if translates else words.transcribe]
        return prompt if is_timed else [*prompt, words.no_timestamps]

    def _listen(
        self, recording: Recording, prompt: list[int], temperatures: Sequence[float], is_timed: bool, no_speech: float
    ) -> Attempt | None:
        """The first sound attempt or else the best, and None if nothing is said."""
        room = recording.max_model_len - len(prompt)
        # With timestamps, the next window takes up what this one had no room for.
        max_tokens = max(min(room, recording.max_model_len // 2) if is_timed else room, 1)
        attempts = []
        for temperature in temperatures:
            attempt = recording.generate(prompt, temperature, max_tokens, self._timed if is_timed else self._untimed)
            attempts.append(attempt := replace(attempt, text=self._words.decode(attempt.token_ids)))
            if attempt.avg_logprob >= _POOR_LOGPROB and not attempt.loops:
                return attempt
            if no_speech > _PROBABLY_NO_SPEECH:
                return None
        return max(attempts, key=lambda attempt: (not attempt.loops, attempt.avg_logprob))

    def _passage(self, attempt: Attempt, start: int, length: int, recording: Recording, no_speech: float) -> Passage:
        stretches, rest = self._split(attempt.token_ids)
        rate, done, warnings = recording.sample_rate, length, []
        if stretches and (rest or attempt.is_cut):
            done = min(stretches[-1].stop, length)
            if start + length == recording.num_samples and len(rest) < 2 and length - done < _TAIL_SECONDS * rate:
                done = length  # about so little, the model would only make something up
        elif rest:
            opening = max(rest[0] - self._words.first_timestamp, 0) * self._tick
            stretches = [_Stretch(opening, length, rest)]
        place = f"The text for {start / rate:.1f} to {(start + done) / rate:.1f} s"
        if attempt.loops:
            warnings.append(f"{place} repeats itself at every temperature. Check it.")
        elif attempt.is_cut and stretches[-1:] and stretches[-1].tokens is rest:
            warnings.append(f"{place} was cut off after {len(rest)} tokens.")
        elif attempt.avg_logprob < _POOR_LOGPROB:
            warnings.append(f"{place} is a guess: the model is unsure at every temperature. Check it.")
        segments = [
            Segment(
                start=(start + min(stretch.start, length)) / rate,
                end=(start + min(stretch.stop, length)) / rate,
                text=text,
                token_ids=list(stretch.tokens),
                window_start=start / rate,
                temperature=attempt.temperature,
                avg_logprob=attempt.avg_logprob,
                compression_ratio=attempt.compression_ratio,
                no_speech_prob=no_speech,
            )
            for index, stretch in enumerate(stretches)
            # One that starts after the recording's end is about the padding.
            if (text := self._words.decode(stretch.tokens)).strip() and (stretch.start < length or not index)
        ]
        text = "".join(segment.text for segment in segments)
        return Passage(stop=start + done, text=text, segments=segments, warnings=warnings)

    def _split(self, tokens: list[int]) -> tuple[list[_Stretch], list[int]]:
        """The segments that were closed, and the tokens of one that was only opened."""
        first = self._words.first_timestamp
        places = [index for index, token in enumerate(tokens) if token >= first]
        stretches = [
            _Stretch((tokens[a] - first) * self._tick, (tokens[b] - first) * self._tick, tokens[a : b + 1])
            for a, b in zip(places[::2], places[1::2], strict=False)
        ]
        return stretches, tokens[sum(len(stretch.tokens) for stretch in stretches) :]
