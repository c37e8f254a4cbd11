"""Ray is only ever started in a network namespace that has nothing but loopback."""

import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

# Its own process ids too, so that nothing outlives a test that fails.
ISOLATED = ["unshare", "-rnpf", "--mount-proc", "--kill-child", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.fixture
def scenario(tmp_path):
    """Runs a function of scenarios.py in the namespace."""
    if not find_spec("ray") or os.cpu_count() < 2:
        pytest.skip("needs ray and two CPUs")
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs a network namespace (unshare and ip)")

    def run(name):
        here = Path(__file__).parent
        with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path
            env = os.environ | {"HOME": short, "RAY_TMPDIR": short, "OMNIZOO_LOG_LEVEL": "INFO"}
            command = [*ISOLATED, sys.executable, here / "scenarios.py", name]
            done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=400)
        log = tmp_path / "log"
        assert done.returncode == 0, done.stderr + (log.read_text() if log.exists() else "")

    return run
