import base64
import io
import os

import av
import numpy as np
import PIL.Image
import pytest

from media.clips import numbered, numbers_in, write_clip
from omnizoo import InputError
from omnizoo.media import load_video
from omnizoo.media.settings import MediaLimits, MediaSettings
from omnizoo.media.videos import open_video


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("h264.mp4", {}),
        ("open-groups.mp4", {"options": {"g": "12", "bf": "2", "x264-params": "scenecut=0:b-adapt=0:open-gop=1"}}),
        ("fragmented.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("hevc-10-bit.mov", {"codec": "libx265", "pixels": "yuv420p10le"}),
        ("h264.mkv", {}),
        ("browser.webm", {"codec": "libvpx-vp9", "live": "1"}),
        ("av1.mp4", {"codec": "libsvtav1"}),
        ("h264.avi", {}),
        ("mpeg4.avi", {"codec": "mpeg4"}),
        ("mjpeg.avi", {"codec": "mjpeg", "pixels": "yuvj420p"}),
        ("h264.ts", {}),
        ("animated.gif", {"codec": "gif", "pixels": "rgb8"}),
    ],
)
def test_every_format_gives_the_frames_asked_for(tmp_path, name, options):
    path = write_clip(tmp_path / name, **options).rename(tmp_path / "клип 1.txt")
    video = load_video(path, num_frames=4)
    assert numbers_in(video.frames) == [0, 13, 26, 39]
    assert video.timestamps == pytest.approx([0, 1.3, 2.6, 3.9])
    assert video.duration == pytest.approx(4)
    assert video.frames[:, 48:].mean(axis=(0, 1, 2)) == pytest.approx([200, 30, 30], abs=12)
    assert numbers_in(load_video(path, fps=0.9).frames) == [0, 11, 22, 33]
    whole = load_video(path.read_bytes()).frames
    assert numbers_in(whole) == list(range(40))
    assert np.array_equal(whole[::13], video.frames)


@pytest.mark.parametrize("form", ["WEBP", "PNG", "GIF", "AVIF"])
def test_every_animated_picture_is_a_video_with_its_own_timing(form):
    first, *rest = (PIL.Image.fromarray(numbered(number)) for number in range(4))
    first.save(file := io.BytesIO(), form, save_all=True, append_images=rest, duration=[500, 1000, 500, 1000])
    video = load_video(file.getvalue())
    assert numbers_in(video.frames) == [0, 1, 2, 3]
    assert [*video.timestamps, video.duration] == pytest.approx([0, 0.5, 1.5, 2, 3])
    assert numbers_in(load_video(file.getvalue(), fps=1).frames) == [0, 1, 3]


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_a_turned_clip_is_upright(tmp_path, degrees):
    frames = load_video(write_clip(tmp_path / "phone.mov", rotation=degrees), num_frames=2).frames
    assert numbers_in(np.rot90(frames, -degrees // 90, axes=(1, 2))) == [0, 39]


@pytest.mark.parametrize("name", ["screen.mp4", "screen.mkv"])
def test_a_variable_rate_is_sampled_by_time(tmp_path, name):
    path = write_clip(tmp_path / name, milliseconds=[*range(0, 1000, 50), *range(4000, 5000, 100)])
    video = load_video(path, fps=1)
    assert numbers_in(video.frames) == [0, 19, 19, 19, 20]
    assert video.timestamps == pytest.approx([0, 0.95, 2, 3, 4])


def test_a_file_cut_short_gives_what_it_has_with_a_warning(tmp_path, caplog):
    whole = write_clip(tmp_path / "a.mp4", count=200, movflags="faststart").read_bytes()
    video = load_video(whole[: len(whole) * 3 // 4], num_frames=3)
    assert numbers_in(video.frames) == [round(10 * time) for time in video.timestamps]
    assert "cut short" in caplog.text


@pytest.mark.parametrize("name", ["a%d.jpg", os.fsdecode(b"\xff.mp4")])
def test_a_files_name_misleads_no_decoder(tmp_path, name):
    path = write_clip(tmp_path / "a.mp4").rename(tmp_path / name)
    assert numbers_in(load_video(path, num_frames=4).frames) == [0, 13, 26, 39]


def test_damage_that_no_wanted_frame_needs_does_no_harm(tmp_path):
    with av.open(path := write_clip(tmp_path / "a.mp4")) as container:
        last = [packet.pos for packet in container.demux() if packet.size][-1]
    data = bytearray(path.read_bytes())
    data[last : last + 4] = b"\x7f\xff\xff\xff"
    assert numbers_in(load_video(data, num_frames=4).frames) == [0, 13, 26, 39]


def test_frames_that_are_given_are_no_download():
    settings = MediaSettings(limits=MediaLimits(max_download_bytes=100))
    assert open_video([PIL.Image.new("RGB", (8, 8))] * 2, settings, None).load().frames.shape == (2, 8, 8, 3)


def test_frames_in_a_data_url():
    encoded = []
    for number in (5, 9):
        PIL.Image.fromarray(numbered(number)).save(file := io.BytesIO(), "JPEG")
        encoded.append(base64.b64encode(file.getvalue()).decode())
    video = load_video("data:video/jpeg;base64," + ",".join(encoded), fps=4)
    assert (numbers_in(video.frames), video.timestamps) == ([5, 9], (0, 0.25))


@pytest.mark.parametrize(
    "text",
    ["ffconcat version 1.0\nfile a.ts\n", "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\na.ts\n#EXT-X-ENDLIST\n"],
)
def test_a_list_of_other_files_is_not_followed(tmp_path, text):
    write_clip(tmp_path / "a.ts")
    (path := tmp_path / "list.m3u8").write_text(text)
    with pytest.raises(InputError, match="known format"):
        load_video(path)
