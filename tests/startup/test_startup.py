import os
import subprocess
import sys

import pytest

from conformance import pack
from omnizoo.startup.threads import thread_count


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True).stdout


def test_help_imports_nothing_heavy():
    code = "import sys, omnizoo.cli; omnizoo.cli.command.build_parser().format_help(); print(*sys.modules)"
    assert not {"numpy", "PIL", "torch"} & set(python(code).split())


def test_offline_a_hub_name_is_found_without_the_hubs_client(tmp_path):
    repository = tmp_path / "models--some--model"
    pack("qwen2-audio").copy(repository / "snapshots" / "abc")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    code = "import gc, sys, omnizoo; omnizoo.LLM('some/model'); assert gc.isenabled(); print(*sys.modules)"
    modules = set(python(code, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path)).split())
    assert "omnizoo.llm" in modules
    assert not {"huggingface_hub.hf_api", "huggingface_hub.file_download", "transformers"} & modules


EVERY_CPU = range(16)


@pytest.mark.parametrize(
    ("current", "allowed", "files", "expected"),
    [
        (8, EVERY_CPU, {}, 8),
        (16, EVERY_CPU, {}, 8),
        (8, [0, 1, 2], {}, 3),
        (4, [0, 8, 1, 9], {}, 2),
        (8, EVERY_CPU, {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "300000 100000"}, 3),
        (8, EVERY_CPU, {"cpu.max": "20000 100000"}, 1),
        (8, EVERY_CPU, {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        (8, EVERY_CPU, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        (5, EVERY_CPU, {"cpu.max": "200000 100000"}, 5),
    ],
)
def test_threads_on_eight_cores_with_hyperthreads(tmp_path, current, allowed, files, expected):
    contents = {"proc/self/cgroup": "3:cpuset:/\n1:cpu,cpuacct:/box\n0::/pod/app\n"}
    contents |= {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for cpu in EVERY_CPU:
        contents[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}\n"
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert thread_count(current, set(allowed), tmp_path) == expected
