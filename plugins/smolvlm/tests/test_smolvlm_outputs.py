"""The authors' outputs: on real weights, and on a tiny random model of other proportions."""

import shutil

import pytest
import torch

from conformance import BACK_ENDS, TOLERANCE, image, pack
from conformance.families import embeddings_of
from omnizoo import LLM, InputError, SamplingParams

PACK = pack("smolvlm-256m")
PROMPT = "User:<image>and<image>Compare them.<end_of_utterance>\nAssistant:"
GREEDY = SamplingParams(temperature=0, max_tokens=1, logprobs=5)


@pytest.fixture(scope="module")
def real_llm():
    return PACK.llm(kernels="cpu")


@pytest.mark.parametrize("case", PACK.cases.values(), ids=repr)
def test_case(real_llm, case):
    case.check(case.run(real_llm))


def test_real_weights_on_the_reference_back_end():
    # More tiles only repeat the same kernels, slowly. The tiny models below take several on both back ends.
    case = PACK.cases["one-image-no-split"]
    case.check(case.run(PACK.llm(kernels="reference")))


@pytest.fixture(scope="module")
def pictures():
    return [image("wide.png"), image("strip.png")]


@pytest.fixture(scope="module", params=[(27, 3), (26, 2)], ids=["as-SmolVLM-2B", "as-Idefics3-8B"])
def tiny(request, tmp_path_factory, pictures):
    """A checkpoint with a larger model's patches to a tile, and transformers' log-probabilities for it."""
    import transformers
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    patches, shuffle = request.param
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    rotary = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rotary["original_max_position_embeddings"] = 256
    text = {"model_type": "llama", "vocab_size": 49280, "initializer_range": 0.2, "rope_parameters": rotary}
    config = transformers.Idefics3Config(
        text_config=sizes | text,
        vision_config=sizes | {"image_size": 2 * patches, "patch_size": 2, "initializer_range": 0.2},
        scale_factor=shuffle,
        image_token_id=49190,
        pad_token_id=2,
    )
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config).eval()
    processor = transformers.Idefics3Processor(
        Idefics3ImageProcessorPil(size={"longest_edge": 4 * patches}, max_image_size={"longest_edge": 2 * patches}),
        transformers.AutoTokenizer.from_pretrained(PACK.model),
        image_seq_len=(patches // shuffle) ** 2,
    )
    folder = tmp_path_factory.mktemp("smolvlm")
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    shutil.copy(PACK.model / "chat_template.json", folder)
    with torch.no_grad():
        logits = model(**processor(text=PROMPT, images=pictures, return_tensors="pt"), logits_to_keep=1).logits
    return folder, logits[0, -1].log_softmax(-1)


def assert_answers(llm, images, logprobs):
    (output,) = llm.generate({"prompt": PROMPT, "multi_modal_data": {"image": images}}, GREEDY, use_tqdm=False)
    got = {token: entry.logprob for token, entry in output.outputs[0].logprobs[0].items()}
    wanted = {token: logprobs[token].item() for token in logprobs.topk(5).indices.tolist()}
    assert got == pytest.approx(wanted, abs=TOLERANCE)


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_other_proportions_match_transformers(tiny, pictures, kernels):
    folder, logprobs = tiny
    assert_answers(LLM(folder, dtype="float32", kernels=kernels), pictures, logprobs)


def test_embeddings_give_the_outputs_of_their_pictures(tiny, pictures):
    folder, logprobs = tiny
    data = embeddings_of(folder, "image", pictures)
    assert data["image_tiles"].tolist() == [[2, 2], [1, 2]]
    assert_answers(LLM(folder, dtype="float32"), data, logprobs)


def test_embeddings_that_do_not_fit_are_refused(tiny):
    llm, rows = LLM(tiny[0], dtype="float32"), torch.zeros(7, 32)
    for data, complaint in [
        ([rows], "image_tiles"),
        ({"image_embeds": [rows], "image_tiles": [[1, 1], [1, 1]]}, "1 image.*has 2"),
        ({"image_embeds": [rows], "image_tiles": [[1, 1]]}, r"shape \[7, 32\]"),
    ]:
        with pytest.raises(InputError, match=complaint):
            llm.generate({"prompt": "<image>", "multi_modal_data": {"image": data}}, use_tqdm=False)
