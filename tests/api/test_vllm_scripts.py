"""What scripts written for vLLM import and call, with only the package's name changed."""

import base64
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

from conformance import MEDIA, image, media, pack
from media.clips import numbers_in, write_clip
from omnizoo import LLM, InputError, SamplingParams
from omnizoo.engine.arg_utils import EngineArgs
from omnizoo.inputs import TextPrompt
from omnizoo.media import load_video
from omnizoo.multimodal.image import convert_image_mode, rescale_image_size, rgba_to_rgb
from omnizoo.multimodal.utils import fetch_audio, fetch_image, fetch_video
from omnizoo.platforms import current_platform
from omnizoo.utils import FlexibleArgumentParser

GREEDY = SamplingParams(temperature=0, max_tokens=2, logprobs=0)
IMAGE, AUDIO = "(<image>./</image>)", "(<audio>./</audio>)"


@pytest.fixture(scope="module")
def llm():
    arguments = EngineArgs(model=pack("minicpm-o-2.6").model)
    arguments.limit_mm_per_prompt = {"image": 2, "video": 0, "audio": 1, "vision_chunk": 0}
    with LLM.from_engine_args(arguments) as llm:
        yield llm


@pytest.fixture(scope="module")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=MEDIA)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def essence(output):
    return output.prompt_token_ids, output.outputs[0].token_ids, output.outputs[0].cumulative_logprob


def test_a_list_of_dicts_is_one_dict_of_lists(llm):
    first, second, sound = image("tiny.png"), image("square.png"), media("audio", "short.flac")
    forms = [[{"image": first, "audio": sound}, {"image": [second]}], {"image": [first, second], "audio": sound}]
    listed, whole = llm.generate([TextPrompt(prompt=IMAGE + AUDIO + IMAGE, multi_modal_data=f) for f in forms], GREEDY)
    assert essence(listed) == essence(whole)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"multi_modal_data": [image("tiny.png")]}, "Each entry of multi_modal_data must be a dict"),
        ({"multi_modal_data": [{"image": None}], "multi_modal_uuids": {"image": "a"}}, "as one dict"),
        ({"multi_modal_data": [{"image": image("tiny.png")}] * 3}, "At most 2 image"),
    ],
)
def test_bad_lists_are_refused(llm, keys, complaint):
    with pytest.raises(InputError, match=complaint):
        llm.generate({"prompt": IMAGE * len(keys["multi_modal_data"]), **keys})


def test_a_chat_takes_bare_pictures_and_samples(llm):
    picture, (samples, _) = image("tiny.png"), media("audio", "short.flac")
    forms = [[picture, samples], [{"type": "image", "image": picture}, {"type": "audio", "audio": samples}]]
    bare, typed = llm.chat([[{"role": "user", "content": [*parts, "What is this?"]}] for parts in forms], GREEDY)
    assert [item.kind for item in bare.items] == ["image", "audio"] and essence(bare) == essence(typed)


def test_fetching_gives_the_files_content(site, tmp_path):
    np.testing.assert_array_equal(fetch_image(f"{site}/wide.png"), image("wide.png"))
    soundfile.write(path := tmp_path / "noise.wav", np.random.default_rng(0).uniform(-1, 1, 500), 22050)
    samples, rate = fetch_audio(f"data:audio/wav;base64,{base64.b64encode(path.read_bytes()).decode()}")
    np.testing.assert_array_equal(samples, soundfile.read(path, dtype="float32")[0])
    assert rate == 22050


def test_fetching_honours_or_refuses_its_options(site, tmp_path):
    Image.new("RGBA", (2, 2)).save(path := tmp_path / "clear.png")
    assert fetch_image(path.as_uri(), {"rgba_background_color": [1, 2, 3]}).getpixel((0, 0)) == (1, 2, 3)
    with pytest.raises(InputError, match="backend"):
        fetch_video(f"{site}/wide.png", {"backend": "opencv"})
    with pytest.raises(InputError, match="404"):
        fetch_audio(f"{site}/missing.wav")


@pytest.mark.parametrize(("options", "count"), [(None, 32), ({"num_frames": 5}, 5)])
def test_a_fetched_video_keeps_its_timing(tmp_path, options, count):
    write_clip(path := tmp_path / "clip.mp4", count=40)
    frames, timing = fetched = fetch_video(path.as_uri(), options)
    assert len(frames) == count and list(numbers_in(frames)) == timing["frames_indices"]
    assert timing["total_num_frames"] == 40
    assert load_video(fetched).timestamps == pytest.approx(load_video(path, num_frames=count).timestamps)


def test_the_helpers_for_images():
    clear = Image.new("RGBA", (10, 4), (255, 0, 0, 51))
    assert convert_image_mode(clear, "RGB").getpixel((0, 0)) == (255, 204, 204)
    assert rgba_to_rgb(clear, (0, 0, 0)).getpixel((0, 0)) == (51, 0, 0)
    assert convert_image_mode(clear, "L").mode == "L"
    assert rescale_image_size(clear, 0.5, Image.Transpose.ROTATE_90).size == (2, 5)


def test_flags_take_dashes_or_underscores_and_values_stay():
    parser = FlexibleArgumentParser()
    parser.add_argument("--model-type", "-m")
    parser.add_argument_group().add_argument("--num_frames", type=int, nargs="+")
    parser.add_argument("rest", nargs="*")
    given = parser.parse_args(["--num-frames", "1", "2", "--model_type=phi3_v", "--", "--model_type"])
    assert vars(given) == {"model_type": "phi3_v", "num_frames": [1, 2], "rest": ["--model_type"]}


def test_the_platform_is_one_of_three():
    kinds = [current_platform.is_cpu(), current_platform.is_cuda(), current_platform.is_rocm()]
    assert sum(kinds) == 1 and kinds[0] != torch.cuda.is_available()


def test_assets_say_what_to_pass_instead():
    with pytest.raises(ImportError, match="pass a path or URL of your own"):
        from omnizoo.assets.image import ImageAsset  # noqa: F401
