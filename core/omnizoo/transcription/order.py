"""What a caller asks of a transcription, and what the model can honour."""

from dataclasses import dataclass
from typing import Any, Literal

from omnizoo.fields import Checked, option, unknown_name
from omnizoo.outputs import Abilities
from omnizoo.plugin import Family, Transcriber, TranscriptionTask
from omnizoo.prompt.tokenizer import require_unicode
from omnizoo.types import InputError

_FALLBACKS = (0.2, 0.4, 0.6, 0.8, 1.0)
_MOST_TEMPERATURES = 16
_MOST_PROMPT_CHARACTERS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Order(Checked):
    language: str | None = None
    task: Literal["transcribe", "translate"] = "transcribe"
    prompt: str | None = None
    temperature: float | list[float] | None = None
    timestamps: bool | None = None
    seed: int = option(0, minimum=-(2**63), maximum=2**64)
    lora_request: Any = None
    priority: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < len(self.temperatures) <= _MOST_TEMPERATURES or not all(0 <= t <= 2 for t in self.temperatures):
            raise InputError(f"temperature must be a number from 0 to 2, or a list of 1 to {_MOST_TEMPERATURES} such.")
        if (length := len(require_unicode(self.prompt or ""))) > _MOST_PROMPT_CHARACTERS:
            raise InputError(f"prompt has {length} characters, and at most {_MOST_PROMPT_CHARACTERS} are taken.")

    @property
    def temperatures(self) -> tuple[float, ...]:
        if isinstance(self.temperature, list):
            return tuple(self.temperature)
        first = self.temperature or 0.0
        return (first, *(higher for higher in _FALLBACKS if higher > first))

    def task_for(self, family: Family, abilities: Abilities) -> TranscriptionTask:
        if not any(modality.kind == "audio" for modality in family.modalities):
            raise InputError(f"{family.name} takes no audio, so it cannot transcribe. Use a model that hears.")
        if not abilities.transcribes:
            raise InputError(
                "This engine allows no audio. Raise limit_mm_per_prompt, or leave out language_model_only."
            )
        how, prompt = family.transcription, (self.prompt or "").strip()
        if self.task == "translate" and not abilities.translates:
            raise InputError(f'task="translate" cannot be honoured: this {family.name} model only transcribes.')
        if self.timestamps and not abilities.timestamps:
            raise InputError(f"timestamps cannot be honoured: {family.name} gives none. Ask for the text alone.")
        if prompt and not (isinstance(how, Transcriber) and how.takes_prompt):
            raise InputError(f"prompt cannot be honoured: {family.name} transcribes by its own. Leave it out.")
        language = how.default_language if self.language is None and isinstance(how, Transcriber) else self.language
        return TranscriptionTask(
            language=_language_code(language, abilities),
            translates=self.task == "translate",
            prompt=prompt,
            temperatures=self.temperatures,
            timestamps=abilities.timestamps and self.timestamps is not False,
        )


def _language_code(language: str | None, abilities: Abilities) -> str | None:
    if language is None:
        return None
    codes = {word.lower(): code for code, name in abilities.languages.items() for word in (name, code)}
    if (code := codes.get(language.lower())) is None:
        raise unknown_name("language for this model", language, codes)
    return code
