import pytest

from engine.support import QWEN, ask, greedy
from omnizoo import SamplingParams


@pytest.fixture
def letters(llm):
    """Parameters under which the model writes plain letters, one a token."""
    ids = llm.get_tokenizer().convert_tokens_to_ids(list("abcdefgh"))
    return lambda **options: greedy(30, temperature=2, seed=0, allowed_token_ids=ids, **options)


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_may_span_tokens(llm, letters, include):
    whole = ask(llm, "Go", letters()).outputs[0].text
    stop = whole[10:13]
    answer = ask(llm, "Go", letters(stop=["never", stop], include_stop_str_in_output=include)).outputs[0]
    assert answer.text == whole[: whole.index(stop) + 3 * include]
    assert (answer.finish_reason, answer.stop_reason) == ("stop", stop)


@pytest.mark.parametrize("skip", [True, False])
def test_a_stop_string_may_be_a_special_token(llm, skip):
    ids = llm.get_tokenizer().convert_tokens_to_ids(["a", "<|box_start|>", "<|box_end|>"])
    options = {"allowed_token_ids": ids, "temperature": 2, "skip_special_tokens": skip}
    answers = (ask(llm, "Go", greedy(30, seed=seed, **options)).outputs[0] for seed in range(20))
    seed, whole = next((n, a) for n, a in enumerate(answers) if ids[2] in a.token_ids and a.token_ids.index(ids[2]) > 2)
    end = whole.token_ids.index(ids[2])
    answer = ask(llm, "Go", greedy(30, seed=seed, stop=["<|box_end|>"], **options)).outputs[0]
    assert (answer.token_ids, answer.stop_reason) == (whole.token_ids[: end + 1], "<|box_end|>")
    assert answer.text == llm.get_tokenizer().decode(whole.token_ids[:end], skip_special_tokens=skip)


def test_a_stop_token_is_in_the_ids_but_not_in_the_text(llm, letters):
    whole = ask(llm, "Go", letters()).outputs[0]
    token = whole.token_ids[5]
    end = whole.token_ids.index(token)
    answer = ask(llm, "Go", letters(stop_token_ids=[token])).outputs[0]
    assert (answer.token_ids, answer.text, answer.stop_reason) == (whole.token_ids[: end + 1], whole.text[:end], token)


@pytest.mark.parametrize("name", ["<|im_end|>", "<|endoftext|>"])
def test_the_models_own_stop_tokens(llm, name):
    token = llm.get_tokenizer().convert_tokens_to_ids(name)

    def run(**options):
        return ask(llm, "Go", SamplingParams(max_tokens=6, logit_bias={token: 100}, **options)).outputs[0]

    assert (run().token_ids, run().finish_reason, run().stop_reason) == ([token], "stop", None)
    assert run(min_tokens=3).token_ids.index(token) == 3
    assert (run(ignore_eos=True).finish_reason, run(ignore_eos=True).text) == ("length", "")
    assert run(ignore_eos=True, skip_special_tokens=False).text == name * 6


def test_only_a_limit_that_the_user_did_not_choose_warns(llm):
    assert ask(llm, "Go", greedy(4)).warnings == []
    output = ask(llm, "Go", SamplingParams(ignore_eos=True))
    assert len(output.outputs[0].token_ids) == 1024
    assert "default of 1024" in output.warnings[0]


def test_a_full_context_ends_the_answer_with_a_warning():
    output = ask(QWEN.llm(max_model_len=40), "Go", greedy(None))
    assert len(output.prompt_token_ids) + len(output.outputs[0].token_ids) == 40
    assert output.outputs[0].finish_reason == "length"
    assert "context is full" in output.warnings[0]
