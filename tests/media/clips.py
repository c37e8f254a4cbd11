"""Video files whose frames show their own number."""

from fractions import Fraction

import av
import numpy as np

OPTIONS = {
    "libx264": {"g": "12", "bf": "2", "x264-params": "scenecut=0:b-adapt=0"},
    "libx265": {"x265-params": "keyint=12:log-level=none:pools=none", "preset": "ultrafast"},
    "libvpx-vp9": {"g": "12", "deadline": "realtime", "crf": "10", "b": "0"},
    "libsvtav1": {"g": "12", "preset": "12"},
}


def numbered(number, width=128, height=64):
    """Eight bars for its bits, above a red band."""
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[:] = np.repeat([255 * (number >> bit & 1) for bit in range(8)], width // 8)[:, None]
    pixels[height // 2 :] = (200, 30, 30)
    return pixels


def numbers_in(frames):
    _, height, width, _ = frames.shape
    return ((frames[:, height // 4, width // 16 :: width // 8, 1] > 127) @ (1 << np.arange(8))).tolist()


def write_clip(path, count=40, codec="libx264", pixels="yuv420p", milliseconds=None, rotation=0, options=None, **muxer):
    """Ten frames a second, unless their times are given."""
    with av.open(str(path), "w", container_options=muxer) as container:
        track = container.add_stream(codec, rate=10, options=options or OPTIONS.get(codec, {}))
        track.width, track.height, track.pix_fmt = 128, 64, pixels
        if milliseconds:
            track.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            track.set_display_rotation(rotation)
        for number, time in enumerate(milliseconds or range(count)):
            frame = av.VideoFrame.from_ndarray(numbered(number), format="rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 1000 if milliseconds else 10)
            container.mux(track.encode(frame))
        container.mux(track.encode(None))
    return path
