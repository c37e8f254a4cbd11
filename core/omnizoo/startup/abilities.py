"""What a model can be asked for, from its family and the engine's limits."""

from omnizoo.outputs import Abilities
from omnizoo.plugin import Transcriber
from omnizoo.startup.config import EngineConfig

_LANGUAGES = """
af:Afrikaans am:Amharic ar:Arabic as:Assamese az:Azerbaijani ba:Bashkir be:Belarusian bg:Bulgarian bn:Bengali
bo:Tibetan br:Breton bs:Bosnian ca:Catalan cs:Czech cy:Welsh da:Danish de:German el:Greek en:English es:Spanish
et:Estonian eu:Basque fa:Persian fi:Finnish fo:Faroese fr:French gl:Galician gu:Gujarati ha:Hausa haw:Hawaiian
he:Hebrew hi:Hindi hr:Croatian ht:Haitian hu:Hungarian hy:Armenian id:Indonesian is:Icelandic it:Italian ja:Japanese
jw:Javanese ka:Georgian kk:Kazakh km:Khmer kn:Kannada ko:Korean la:Latin lb:Luxembourgish ln:Lingala lo:Lao
lt:Lithuanian lv:Latvian mg:Malagasy mi:Maori mk:Macedonian ml:Malayalam mn:Mongolian mr:Marathi ms:Malay mt:Maltese
my:Burmese ne:Nepali nl:Dutch nn:Nynorsk no:Norwegian oc:Occitan pa:Punjabi pl:Polish ps:Pashto pt:Portuguese
ro:Romanian ru:Russian sa:Sanskrit sd:Sindhi si:Sinhala sk:Slovak sl:Slovenian sn:Shona so:Somali sq:Albanian
sr:Serbian su:Sundanese sv:Swedish sw:Swahili ta:Tamil te:Telugu tg:Tajik th:Thai tk:Turkmen tl:Tagalog tr:Turkish
tt:Tatar uk:Ukrainian ur:Urdu uz:Uzbek vi:Vietnamese yi:Yiddish yo:Yoruba yue:Cantonese zh:Chinese
"""


def abilities_of(config: EngineConfig) -> Abilities:
    family, how = config.family, config.family.transcription
    chats = not any(modality.is_cross_attended for modality in family.modalities)
    limit = config.items.limits.declared.get("audio")
    if limit is None or limit.count == 0:
        return Abilities(chats=chats, transcribes=False, translates=False, timestamps=False, languages={})
    names = dict(entry.split(":") for entry in _LANGUAGES.split())
    if isinstance(how, Transcriber):
        translates, timestamps = how.translates, how.gives_timestamps
        names = {code: names.get(code, code) for code in how.languages}
    else:
        translates, timestamps = how.translate is not None, False
    return Abilities(chats=chats, transcribes=True, translates=translates, timestamps=timestamps, languages=names)
