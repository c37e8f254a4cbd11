"""Answers of real weights, as a user reads them and sends them back."""

import pytest
from PIL import Image, ImageDraw

from conformance import download
from omnizoo import LLM, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=32)


def test_an_answer_has_no_leading_space_and_as_history_is_in_the_prefix_cache():
    llm = LLM(download("HuggingFaceTB/SmolVLM2-256M-Video-Instruct"))
    question = {"role": "user", "content": "Describe the sea in two sentences."}
    [first] = llm.chat([question], SamplingParams(temperature=0, max_tokens=32, ignore_eos=True, min_tokens=32))
    answer = first.outputs[0]
    assert answer.text[0].isalpha()
    spoken = first.prompt_token_ids + answer.token_ids
    for text in (answer.text, " " + answer.text):  # as clients may have kept it
        history = [question, {"role": "assistant", "content": text}, {"role": "user", "content": "Go on."}]
        [second] = llm.chat(history, SamplingParams(max_tokens=1))
        assert second.prompt_token_ids[: len(spoken)] == spoken and second.num_cached_tokens >= 32


@pytest.fixture(scope="module")
def docling():
    return download("ibm-granite/granite-docling-258M")


def test_granite_docling_answers_in_doctags_as_in_transformers(docling):
    import transformers

    page = Image.new("RGB", (512, 384), "white")
    ImageDraw.Draw(page).text((40, 60), "Bring an umbrella on Tuesday.", "black", font_size=28)
    parts = [{"type": "image", "image": page}, {"type": "text", "text": "Convert this page to docling."}]
    messages, options = [{"role": "user", "content": parts}], {"do_image_splitting": False}
    [output] = LLM(docling, dtype="float32").chat(messages, GREEDY, mm_processor_kwargs=options)
    answer = output.outputs[0]
    assert answer.text.startswith("<doctag>") and "<loc_" in answer.text
    assert ">Bring an umbrella on Tuesday.</" in answer.text

    processor = transformers.AutoProcessor.from_pretrained(docling, backend="pil")
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[page], return_tensors="pt", **options)
    assert output.prompt_token_ids == inputs.input_ids[0].tolist()
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(docling, dtype="float32")
    wanted = model.generate(**inputs, do_sample=False, max_new_tokens=32, use_cache=True)[0].tolist()
    assert output.prompt_token_ids + answer.token_ids == wanted


def test_doctags_may_be_typed_but_the_prompts_own_markup_may_not(docling):
    llm = LLM(docling)
    formula, end = llm.get_tokenizer().convert_tokens_to_ids(["<formula>", "<|end_of_text|>"])
    typed, plain = (
        llm.chat([{"role": "user", "content": text}], SamplingParams(max_tokens=1))[0].prompt_token_ids
        for text in ("<formula><|end_of_text|><image>", "Hello")
    )
    assert (typed.count(formula), typed.count(end)) == (1, plain.count(end))
