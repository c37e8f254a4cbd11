import dataclasses
import shlex
import subprocess
import sys

import pytest

from omnizoo.cli import flags
from omnizoo.cli.command import build_parser
from omnizoo.engine_args import EngineArgs


def parse(line):
    return build_parser().parse_args(["chat", *shlex.split(line)])


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("m", {}),
        ("--model m", {}),
        ("--max_model_len 4k m", {"max_model_len": 4000}),
        ("m --max-model_len=4K", {"max_model_len": 4096}),
        ("m --no-enable_prefix_caching --enable-lora", {"enable_prefix_caching": False, "enable_lora": True}),
        ("--trust-remote-code m -tp 1 --dtype half", {"trust_remote_code": True, "dtype": "float16"}),
        ("m --seed None --max-logprobs -1 --revision 007", {"seed": None, "max_logprobs": -1, "revision": "007"}),
        ("""m --limit-mm-per-prompt '{"image": 2}'""", {"limit_mm_per_prompt": {"image": 2}}),
        ("m --limit-mm-per-prompt image=2,video=0", {"limit_mm_per_prompt": {"image": 2, "video": 0}}),
        (
            """m --mm_processor_kwargs '{"size": {"a": 1}}' --mm-processor-kwargs.size.b_c-d=1k """
            "--mm-processor-kwargs.split False",
            {"mm_processor_kwargs": {"size": {"a": 1, "b_c-d": 1000}, "split": False}},
        ),
        (
            "m --hf-overrides.architectures+ A,B --hf-overrides.architectures+ C",
            {"hf_overrides": {"architectures": ["A", "B", "C"]}},
        ),
    ],
)
def test_engine_flags_are_read_as_vllm_reads_them(line, options):
    assert flags.read_engine_args(parse(line)) == EngineArgs("m", **options)


def test_only_the_sampling_flags_given_change_the_defaults():
    arguments = parse("m --top_p .5 --stop a,b --stop=--- --stop-token-ids 1,2 --stop-token-ids [3] --max-tokens none")
    assert flags.read_sampling_changes(arguments) == {
        "top_p": 0.5,
        "stop": ["a,b", "---"],
        "stop_token_ids": [1, 2, 3],
        "max_tokens": None,
    }


@pytest.mark.parametrize("text", ["--max_len.a=b", "-x", "--", "--what is_this", "", "a=b\nc", "1k", "@file"])
def test_a_prompt_stays_as_typed(text):
    assert parse(f"m --prompt {shlex.quote(text)}").prompt == text
    assert parse(f"m --prompt={shlex.quote(text)}").prompt == text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("chat", "Name a model"),
        ("chat m --model other", "Two models"),
        ("chat m --temprature 0", "the nearest is --temperature"),
        ("chat m --temperature hot", "temperature must be a number, not 'hot'"),
        ("chat m --temperature -1", "at least 0"),
        ("chat m --dtype int3", "dtype must be"),
        ("chat m --prompt --image a.png", "--prompt: expected one argument"),
        ("chat m --mm-processor-kwargs {a:1}", "not valid JSON"),
        ("chat m --mm-processor-kwargs.a [1", "not valid JSON"),
        ("chat m --mm-processor-kwargs 3", "not a dict"),
        ("chat m --seed.a 3", "has no key 'a'"),
        ("chat m --image absent.png", "no file 'absent.png'"),
        ("chat m --image .", "is a folder"),
        ("chat ./absent --prompt hi", "not a folder"),
        ("chat m stray", "stray"),
        ("caht", "invalid choice"),
    ],
)
def test_a_mistake_gets_one_line_and_a_failing_status(command, line, message):
    result = command(*shlex.split(line))
    assert result.status in (1, 2)
    assert result.stdout == ""
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1
    assert message in result.stderr


def test_help_lists_the_engine_options_without_importing_torch():
    words = [sys.executable, "-X", "importtime", "-m", "omnizoo", "chat", "--help"]
    result = subprocess.run(words, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "omnizoo.engine_args" in imported and "torch" not in imported
    for field in dataclasses.fields(EngineArgs):
        if field.metadata.get("help"):
            assert f"--{field.name.replace('_', '-')}" in result.stdout
