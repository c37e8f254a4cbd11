"""Each engine in each of its modes: what it needs from the peers' folder, and how it is started."""

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from omnizoo.cli.bench import count_cpus, cpu_features

FLOAT32, AUTO, INT8 = OURS = ("omnizoo-float32", "omnizoo-auto", "omnizoo-int8")
BASELINE = "transformers"
PAGE_FOLDER = "models/pages"
"""Among the peers, for the model that converts pages."""
NO_DRAFTS = "omnizoo-no-drafts"
"""The default mode without speculation. It converts pages only to show what drafts gain, and is nobody's rival."""


@dataclass(frozen=True, kw_only=True)
class Entrant:
    name: str
    module: str
    settings: dict[str, Any]
    """For the module's `Engine`. Each `Path` among them must exist."""
    python: Path = Path(sys.executable)
    environment: dict[str, str] = field(default_factory=dict)
    is_quantised: bool = False
    is_default: bool = True
    extra_image_tokens: int = 0
    """How many more tokens of markup it may put round an image."""
    spin_seconds: float = 0
    """How long its threads stay busy after an answer, which the next engine must not pay for."""

    @property
    def missing(self) -> list[Path]:
        return [path for path in (self.python, *self.settings.values()) if isinstance(path, Path) and not path.exists()]


def list_entrants(model: str, peers: Path | None, folder: str = "models") -> dict[str, Entrant]:
    own_python = peers and peers / "transformers/bin/python"
    entrants = [
        Entrant(name=FLOAT32, module="omnizoo", settings={"model": model, "dtype": "float32"}),
        Entrant(name=AUTO, module="omnizoo", settings={"model": model, "dtype": "auto"}),
        Entrant(
            name=INT8,
            module="omnizoo",
            settings={"model": model, "dtype": "auto", "quantization": "int8"},
            is_quantised=True,
        ),
        Entrant(
            name=BASELINE,
            module="transformers",
            settings={"model": model},
            python=own_python if own_python and own_python.exists() else Path(sys.executable),
        ),
    ]
    if peers:
        entrants += [
            _llama_cpp(peers, folder, "f16"),
            _llama_cpp(peers, folder, "q8_0"),
            _openvino(peers, folder, "16bit", "fp16", {}),
            _openvino(peers, folder, "int8", "int8", {}),
            _openvino(
                peers, folder, "float32", "fp16", {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
            ),
            _vllm(peers, model, "float32"),
            _vllm(peers, model, "bfloat16"),
            _vllm(peers, model, "float32", is_compiled=True),
            _vllm(peers, model, "bfloat16", is_compiled=True),
        ]
    return {entrant.name: entrant for entrant in entrants}


def list_page_entrants(model: str, peers: Path | None) -> dict[str, Entrant]:
    known = list_entrants(model, peers, PAGE_FOLDER)
    changes = {
        "omnizoo": {"speculative_config": None, "media_io_kwargs": {"image": {"pages": 1}}},
        "llama_cpp": {"slots": 1},
        "vllm": {"max_model_len": 8192, "longest_edge": 2048},  # the model's own
    }
    for name, entrant in known.items():
        is_default = entrant.is_default and name not in (BASELINE, "vllm-float32")  # these take minutes for a page
        known[name] = replace(
            entrant, settings=entrant.settings | changes.get(entrant.module, {}), is_default=is_default
        )
    settings = known[AUTO].settings | {"speculative_config": False}
    return known | {NO_DRAFTS: replace(known[AUTO], name=NO_DRAFTS, settings=settings, is_default=False)}


def _llama_cpp(peers: Path, folder: str, weights: str) -> Entrant:
    # The quickest of its towers, which the quantised one is not.
    is_bfloat16 = "avx512_bf16" in cpu_features() and (peers / folder / "mmproj-bf16.gguf").exists()
    tower = "bf16" if is_bfloat16 else "f32"
    return Entrant(
        name=f"llama.cpp-{weights}",
        module="llama_cpp",
        settings={
            "server": peers / "llama.cpp/bin/llama-server",
            "model": peers / folder / f"text-{weights}.gguf",
            "tower": peers / folder / f"mmproj-{tower}.gguf",
            "precision": f"{weights.upper()} text, {tower.upper()} tower",
            "threads": count_cpus(),
        },
        is_quantised=weights != "f16",
        extra_image_tokens=2,
    )


def _openvino(peers: Path, folder: str, mode: str, files: str, config: dict[str, str]) -> Entrant:
    weights = "float16" if files == "fp16" else files
    return Entrant(
        name=f"openvino-{mode}",
        module="openvino",
        settings={"model": peers / folder / f"openvino-{files}", "weights": weights, "config": config},
        python=peers / "openvino/bin/python",
        is_quantised=files == "int8",
        is_default=not config,
    )


def _vllm(peers: Path, model: str, dtype: str, is_compiled: bool = False) -> Entrant:
    libraries = (peers / "tcmalloc/lib/libtcmalloc_minimal.so.4", peers / "vllm/lib/libiomp5.so")
    return Entrant(
        name=f"vllm-{dtype}{'-compiled' if is_compiled else ''}",
        module="vllm",
        settings={
            "model": model,
            "dtype": dtype,
            "is_compiled": is_compiled,
            "max_model_len": 1024,
            "longest_edge": 1024,
        },
        python=peers / "vllm/bin/python",
        environment={
            "LD_PRELOAD": ":".join(str(library) for library in libraries if library.exists()),
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_CPU_KVCACHE_SPACE": "1",
            # Left to itself, it keeps a core back for a front end.
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": str(count_cpus()),
        },
        is_default=not is_compiled,
        spin_seconds=0.25,  # Intel OpenMP's
    )
