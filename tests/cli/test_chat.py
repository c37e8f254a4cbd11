"""`omnizoo chat` on a tiny checkpoint, held against the Python API."""

import os
import pty
import select
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from conformance.checkpoint import build
from omnizoo import LLM, SamplingParams

PACKS = Path(__file__).parent.parent / "conformance"
IMAGE = PACKS / "media" / "tiny.png"
SHORT = ("--temperature", "0", "--max-tokens", "6", "--repetition-penalty", "1")
ENDLESS = ("--ignore-eos", "--max-tokens", "none")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build(PACKS / "qwen2-vl", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def answer(model):
    llm = LLM(model)
    params = SamplingParams(temperature=0, max_tokens=6)
    return lambda *messages: llm.chat(list(messages), params, use_tqdm=False)[0].outputs[0].text.lstrip(" ")


def user(text, *images):
    return {"role": "user", "content": [*({"type": "image", "image": image} for image in images), text]}


def test_stdout_holds_only_the_answer(command, model, answer):
    result = command("chat", model, "--image", IMAGE, "--system", "Be brief.", "--prompt", "What is it?", *SHORT)
    expected = answer({"role": "system", "content": "Be brief."}, user("What is it?", IMAGE))
    assert expected
    assert (result.status, result.stdout) == (0, f"{expected}\n")


def test_an_image_may_come_through_a_pipe(command, model, answer):
    with subprocess.Popen(["cat", IMAGE], stdout=subprocess.PIPE) as cat:
        result = command("chat", model, "--image", f"/dev/fd/{cat.stdout.fileno()}", "--prompt", "What?", *SHORT)
    assert result.stdout == answer(user("What?", IMAGE)) + "\n"


def test_a_warning_goes_once_to_stderr(command, model):
    result = command("chat", model, "--prompt", "Hi", "--ignore-eos")
    assert result.status == 0
    assert result.stderr.count("max_tokens") == result.stderr.partition("warning: ")[2].count("max_tokens") > 0
    assert result.stderr.count("warning: ") == 1


def test_an_unreadable_image_is_named(command, model):
    result = command("chat", model, "--image", __file__, "--prompt", "What?")
    assert (result.status, result.stdout) == (1, "")
    assert "test_chat.py" in result.stderr.partition("error: ")[2]


def test_a_conversation_keeps_its_turns_until_cleared(command, model, answer, tmp_path):
    dropped = shutil.copy(IMAGE, tmp_path / "my picture.png")
    lines = f"\ufeff/image '{dropped}'\r\nOne\r\n\r\n/etc is a folder\r\n/clear\r\nThree\r\n/exit\r\nNever asked\r\n"
    result = command("chat", model, *SHORT, stdin=lines.encode())
    first = answer(user("One", IMAGE))
    second = answer(user("One", IMAGE), {"role": "assistant", "content": first}, user("/etc is a folder"))
    assert (result.status, result.stdout) == (0, f"{first}\n{second}\n{answer(user('Three'))}\n")


def test_a_failed_message_leaves_the_conversation_usable(command, model, answer):
    result = command("chat", model, *SHORT, stdin=f"/image absent.png\n/image {__file__}\nOne\nTwo\n".encode())
    assert (result.status, result.stdout) == (1, answer(user("Two")) + "\n")
    assert result.stderr.count("error: ") == 2


@contextmanager
def chat_process(*words, **streams):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    with subprocess.Popen(
        [sys.executable, "-m", "omnizoo", "chat", *words],
        env=os.environ | {"OMNIZOO_LOG_LEVEL": "WARNING"},
        # A suite that runs in the background would pass on its ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **streams,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(stream, marker=b""):
    seen = b""
    while not seen or marker not in seen:
        assert select.select([stream], [], [], 120)[0], seen
        piece = os.read(stream.fileno(), 4096)
        assert piece, seen
        seen += piece


def test_ctrl_c_ends_a_streaming_answer_quietly(model):
    with chat_process(model, "--prompt", "Hi", *ENDLESS) as process:
        read_until(process.stdout)
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60)[1], process.returncode) == (b"", 130)


def test_a_closed_pipe_ends_the_command_quietly(model):
    with chat_process(model, "--prompt", "Hi", *ENDLESS) as process:
        read_until(process.stdout)
        process.stdout.close()
        assert (process.wait(timeout=60), process.stderr.read()) == (141, b"")


def test_at_a_terminal_ctrl_c_stops_only_the_answer(model):
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, chat_process(model, *ENDLESS, stdin=terminal) as process:
        os.close(terminal)
        read_until(process.stderr, b">>> ")
        keys.write(b"Hi\n")
        read_until(process.stdout)
        process.send_signal(signal.SIGINT)
        read_until(process.stderr, b">>> ")
        keys.write(b"\x04")
        assert process.wait(timeout=60) == 0
