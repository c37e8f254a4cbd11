"""`omnizoo serve`, started on loopback."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import httpx2

KEY = "open-sesame"


@contextmanager
def serving(*flags, **environment):
    command = [sys.executable, "-m", "omnizoo", "serve", *map(str, flags), "--port", "0"]
    environment = {**os.environ, "OMNIZOO_LOG_LEVEL": "INFO", **environment}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            log = ""
            while not (found := re.search(r"Serving .* at (http://127.0.0.1:\d+)", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            headers = {"Authorization": f"Bearer {KEY}"}
            with httpx2.Client(base_url=found[1], headers=headers, trust_env=False, timeout=60) as http:
                yield process, http
        finally:
            process.kill()
