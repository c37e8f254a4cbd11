import pytest

from omnizoo import Abilities, Segment, Transcription
from omnizoo.protocol.transcript_formats import TranscriptWriter
from serve.recordings import cues

ABILITIES = Abilities(chats=False, transcribes=True, translates=True, timestamps=True, languages={})
SCORES = {"window_start": 0, "temperature": 0, "avg_logprob": 0, "compression_ratio": 1, "no_speech_prob": 0}


def heard(*timed_texts, finished=True):
    segments = [Segment(start=start, end=end, text=text, token_ids=[], **SCORES) for start, end, text in timed_texts]
    return Transcription(text="".join(one.text for one in segments).lstrip(), segments=segments, finished=finished)


@pytest.mark.parametrize("form", ["srt", "vtt"])
@pytest.mark.parametrize(
    "text",
    [
        "one\n\n2\n00:00:07,000 --> 00:00:08,000\r\n\r\ntwo",
        "00:00:07,000 --> 00:00:08,000",
        "00:00:07.000 --> 00:00:08.000",
        "<b>bold</b> <font color=red> 1 < 2 > 0",
        "&amp; &lt; AT&T",
        "NOTE 你好\u2028é",
    ],
)
def test_a_player_shows_what_was_said_as_text(form, text):
    written = TranscriptWriter(form, ABILITIES).more(heard((0, 1.5, f" {text}"), (2, 3, " Next.")))
    shown = [(start, end, said.replace("\u2060", "")) for start, end, said in cues(written, form)]
    assert shown == [(0, 1.5, " ".join(text.split())), (2, 3, "Next.")]


def test_srt_holds_no_style_code():
    written = TranscriptWriter("srt", ABILITIES).more(heard((0, 1, r"{\an8}up\Ndown")))
    assert "{\\" not in written and "\\N" not in written
    assert written.replace("\u2060", "").splitlines()[2] == r"{\an8}up\Ndown"


def test_times_round_as_a_whole_and_empty_cues_are_left_out():
    written = TranscriptWriter("srt", ABILITIES).more(heard((0, 1, " "), (3599.9996, 3599.9996, " A"), (4e5, 5e5, "B")))
    assert written == "1\n01:00:00,000 --> 01:00:00,001\nA\n\n2\n111:06:40,000 --> 138:53:20,000\nB\n\n"


@pytest.mark.parametrize("form", ["text", "json", "verbose_json", "srt", "vtt"])
def test_a_file_written_as_it_grows_equals_one_written_at_the_end(form):
    said, writer = [(0, 1, " One."), (1, 2, " Two."), (31, 32, " Three.")], TranscriptWriter(form, ABILITIES)
    pieces = [writer.more(heard(*said[:count], finished=count == 3)) for count in (0, 2, 2, 3)]
    assert "".join(pieces) == TranscriptWriter(form, ABILITIES).more(heard(*said))
