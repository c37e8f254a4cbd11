"""These find the plugin as users do, so install it first: pip install -e '.[test]'"""

import pytest
from PIL import Image

from omnizoo import LLM, SamplingParams
from omnizoo.testing import check_plugin
from tiny_checkpoint import write_checkpoint


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("model") / "tiny"))


@pytest.fixture(scope="module")
def llm(model):
    return LLM(model, dtype="float32")


def ask(llm, picture, **options):
    content = [{"type": "image", "image": picture}, {"type": "text", "text": "What is this?"}]
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=1)
    [output] = llm.chat([{"role": "user", "content": content}], params, mm_processor_kwargs=options, use_tqdm=False)
    return output


def test_the_family_keeps_the_contract(model):
    check_plugin(model)


@pytest.mark.parametrize(
    ("size", "options", "patches"), [((17, 8), {}, 3), ((640, 480), {}, 16), ((640, 480), {"max_grid": 2}, 4)]
)
def test_a_picture_takes_one_token_for_each_patch(llm, size, options, patches):
    one_patch = ask(llm, Image.new("RGB", (8, 8)))
    output = ask(llm, Image.new("RGB", size), **options)
    assert len(output.prompt_token_ids) - len(one_patch.prompt_token_ids) == patches - 1


def test_the_answer_depends_on_the_picture(llm):
    red, blue = (ask(llm, Image.new("RGB", (32, 32), colour)).outputs[0] for colour in ("red", "blue"))
    assert red.cumulative_logprob != pytest.approx(blue.cumulative_logprob, abs=1e-3)
