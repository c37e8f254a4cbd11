"""A client of llama-server, which it starts on loopback."""

import base64
import json
import os
import re
import socket
import subprocess
import time
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from PIL.Image import Image

from benchmarks.calls import Call, Description, Generated


class Engine:
    def __init__(self, server: str, model: str, tower: str, precision: str, threads: int, slots: int = 16) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self._precision = precision
        self._flags = f"-t {threads} -fa on -np {slots} -c 8192 --cache-ram 0 --no-warmup"
        command = [server, "-m", model, "--mmproj", tower, "--host", "127.0.0.1", "--port", str(self._port)]
        environment = os.environ | {"LLAMA_MEDIA_MARKER": "<image>"}
        self._server = subprocess.Popen(command + self._flags.split(), env=environment, stdin=subprocess.DEVNULL)
        while self._server.poll() is None:
            try:
                self._ask("/health")
                return
            except OSError:
                time.sleep(0.02)
        raise RuntimeError(f"llama-server ended with status {self._server.returncode}.")

    def describe(self) -> Description:
        return Description(
            version=f"llama.cpp {self._ask('/props')['build_info']}", precision=self._precision, settings=self._flags
        )

    def peak_bytes(self) -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self._server.pid}/status").read_text())[0]) << 10

    def generate(self, call: Call, images: list[Image]) -> Generated:
        prompts: list[Any] = list(call.prompts)
        for index, path in enumerate(call.images):
            data = base64.b64encode(Path(path).read_bytes()).decode()
            prompts[index] = {"prompt_string": prompts[index], "multimodal_data": [data]}
        sampling = {"n_predict": call.num_new_tokens, "temperature": 0, "top_k": 1}
        sampling |= {"ignore_eos": not call.is_page, "cache_prompt": not call.is_page}
        reply = self._ask("/completion", {"prompt": prompts, "samplers": ["top_k"], **sampling})
        answers = reply if isinstance(reply, list) else [reply]
        return Generated(
            prompt_lengths=[answer["tokens_evaluated"] for answer in answers],
            answer_lengths=[answer["tokens_predicted"] for answer in answers],
            first_token_time=time.time() - max(answer["timings"]["predicted_ms"] for answer in answers) / 1000,
            text=answers[0]["content"],
        )

    def _ask(self, path: str, body: Any = None) -> Any:
        connection = HTTPConnection("127.0.0.1", self._port)
        try:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            response = connection.getresponse()
            if response.status != 200:
                raise OSError(f"llama-server answered {response.status}: {response.read().decode()}")
            return json.load(response)
        finally:
            connection.close()
