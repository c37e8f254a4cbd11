import io

import av
import numpy as np

TONE = (0.5 * np.sin(np.arange(36_000) * 2 * np.pi * 440 / 24_000)).astype(np.float32)


def decoded(data):
    with av.open(io.BytesIO(data)) as file:
        resampler = av.AudioResampler("flt", "mono", 24_000)
        frames = [new for frame in [*file.decode(audio=0), None] for new in resampler.resample(frame)]
        return file.format.name, np.concatenate([frame.to_ndarray()[0] for frame in frames])
