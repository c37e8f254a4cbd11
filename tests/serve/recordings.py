"""Speech for the tests of transcribing. good_morning.opus is eSpeak NG saying "Good morning"."""

import io
from functools import cache

import av
import numpy as np

from conformance import MEDIA, download
from omnizoo.media import load_audio

SPEECH = MEDIA / "good_morning.opus"
RATE = 16000


@cache
def whisper():
    return download("openai/whisper-tiny")


def encoded(container, codec, samples, with_pictures=False):
    with av.open(data := io.BytesIO(), "w", format=container) as file:
        pictures = file.add_stream("mpeg4", rate=1, width=16, height=16) if with_pictures else None
        sound = file.add_stream(codec, rate=RATE, layout="mono") if codec else None
        if pictures:
            file.mux([*pictures.encode(av.VideoFrame(16, 16, "yuv420p")), *pictures.encode()])
        if sound:
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate = RATE
            file.mux([*sound.encode(frame), *sound.encode()])
    return data.getvalue()


def spoken(every=0, times=1):
    """Samples, in which the greeting starts `every` so many seconds."""
    once = load_audio(SPEECH, RATE).samples
    return np.tile(np.pad(once, (0, max(every * RATE - len(once), 0))), times)


def cues(text, form):
    """As FFmpeg reads subtitles: the start, the end and the text, in which a style would show in braces."""
    with av.open(io.BytesIO(text.encode()), format={"srt": "srt", "vtt": "webvtt"}[form]) as file:
        return [
            (packet.pts / 1000, (packet.pts + packet.duration) / 1000, cue.ass.decode().split(",", 8)[8])
            for packet in file.demux()
            if packet.size
            for cue in packet.decode()
        ]
