"""Where files come from: a folder, or a hub repository whose files are downloaded as they are asked for."""

import json
import re
import shutil
import weakref
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from omnizoo.log import logger
from omnizoo.types import CheckpointError

_REPOSITORY_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_HUB_TIMEOUT_SECONDS = 5
_GO_ONLINE = "Start once with the hub within reach, and without HF_HUB_OFFLINE"


class Files:
    """The files of a folder. `name` is what the user called it."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def can_open(self, file: str) -> bool:
        """`has`, for a file that another can stand in for: offline, a model may have one that is out of reach."""
        return self.has(file)

    def names(self) -> list[str]:
        """Of the files at the top level."""
        return sorted(path.name for path in self.folder.iterdir() if path.is_file())

    def ending_in(self, suffix: str) -> list[str]:
        """Of the files here and in the folders just below, those that can be opened."""
        paths = (path for depth in ("*", "*/*") for path in self.folder.glob(depth + suffix) if path.is_file())
        return sorted(path.relative_to(self.folder).as_posix() for path in paths)

    def has_settings(self, file: str) -> bool:
        """`has`, for a file whose absence means that defaults apply."""
        return self.has(file)

    def path(self, file: str) -> Path:
        if not self.has(file):
            raise CheckpointError(f"{self.name} has no {file}. Check that it was copied or downloaded whole.")
        return self.folder / file

    def text(self, file: str) -> str:
        data = self.path(file).read_bytes()
        try:
            # Editors on Windows add a byte order mark, and some shells there write UTF-16.
            text = data.decode(json.detect_encoding(data))
        except UnicodeDecodeError as error:
            raise CheckpointError(f"{file} of {self.name} is not UTF-8 text ({error}). Save it as UTF-8.") from None
        return text.replace("\r\n", "\n")

    def json(self, file: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file."""
        if not self.has_settings(file):
            return {}
        try:
            content = json.loads(self.text(file))
        except json.JSONDecodeError as error:
            raise CheckpointError(f"{file} of {self.name} is not valid JSON: {error}.") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{file} of {self.name} must hold a JSON object.")
        return content


class _HubFiles(Files):
    def __init__(self, name: str, folder: Path, listing: set[str], download_options: dict[str, Any]) -> None:
        super().__init__(name, folder)
        self._listing = listing
        self._download_options = download_options

    def has(self, file: str) -> bool:
        return file in self._listing

    def names(self) -> list[str]:
        return sorted(name for name in self._listing if "/" not in name)

    def ending_in(self, suffix: str) -> list[str]:
        return sorted(name for name in self._listing if name.endswith(suffix))

    def has_settings(self, file: str) -> bool:
        if not self.has(file):
            with suppress(OSError):  # the cache may be read-only
                (marker := _absence_marker(self.folder, file)).parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
        return self.has(file)

    def path(self, file: str) -> Path:
        if self.has(file) and not (self.folder / file).is_file():
            _download(self.name, file, revision=self.folder.name, **self._download_options)
        return super().path(file)


class _CachedFiles(Files):
    """A snapshot in the download cache, which holds only the files that somebody has asked for."""

    def __init__(self, repository: str, folder: Path) -> None:
        super().__init__(f"the downloaded copy of {repository}", folder)
        # Not every release of the hub's client records what a commit holds.
        self._listing = Files(self.name, folder.parents[1] / "trees").json(f"{folder.name}.json").get("files") or {}
        self._doubted: set[str] = set()

    def has(self, file: str) -> bool:
        return file in self._listing or self.can_open(file)

    def can_open(self, file: str) -> bool:
        return super().has(file)

    def names(self) -> list[str]:
        return sorted({*super().names(), *(name for name in self._listing if "/" not in name)})

    def has_settings(self, file: str) -> bool:
        is_known = self._listing or self.has(file) or _absence_marker(self.folder, file).exists()
        if not is_known and file not in self._doubted:
            self._doubted.add(file)
            logger.warning("%s has no %s. If the model has one, results may differ. %s.", self.name, file, _GO_ONLINE)
        return self.has(file)

    def path(self, file: str) -> Path:
        if self.has(file) and not self.can_open(file):
            raise CheckpointError(f"{self.name} lacks {file}, which the model has and its results need. {_GO_ONLINE}.")
        return super().path(file)


def _absence_marker(snapshot: Path, file: str) -> Path:
    """How the hub's cache records that a commit has no such file."""
    return snapshot.parents[1] / ".no_exist" / snapshot.name / file


def open_files(
    name: str,
    anchor: str | None,
    *,
    revision: str | None = None,
    cache_dir: str | None = None,
    token: str | bool | None = None,
) -> Files:
    """Open a folder or a hub repository, which must hold any file `anchor`. Without the hub, its cache serves."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise CheckpointError(f"A revision was given, but {name} is a folder. Remove it, or give a hub name.")
        files = _expanded(name, folder) if _is_shortened(folder) else Files(name, folder)
        if anchor is None:
            return files
        if not files.has(anchor) and (base := files.json("adapter_config.json").get("base_model_name_or_path")):
            raise CheckpointError(
                f"{name} has no {anchor}: it is an adapter for {base}. Start that model with enable_lora=True, "
                "and name the adapter in a LoRARequest or in --lora-modules."
            )
        files.path(anchor)
        return files
    if folder.exists() or not _REPOSITORY_NAME.fullmatch(name):
        raise CheckpointError(f"{name!r} is not a folder. Give the folder that holds {anchor or 'it'}, or a hub name.")

    import huggingface_hub as hub
    from huggingface_hub import constants

    snapshot = _cached_snapshot(name, anchor, revision, cache_dir or constants.HF_HUB_CACHE)
    if snapshot and constants.HF_HUB_OFFLINE:
        return _CachedFiles(name, snapshot)
    try:
        info = hub.model_info(name, revision=revision, token=token, timeout=_HUB_TIMEOUT_SECONDS)
    except Exception as error:  # the hub's client has changed its HTTP library, and so its exceptions, more than once
        if not snapshot:
            raise CheckpointError(
                f"{name!r} is not a folder, is not in the download cache, and the hub did not offer it. Check the "
                f"spelling and the connection; a gated model needs hf_token. The hub's client said: {error}"
            ) from None
        logger.debug("Using the downloaded copy of %s: %s", name, error)
        return _CachedFiles(name, snapshot)
    options = {"cache_dir": cache_dir, "token": token}
    if anchor is None:
        snapshot = _new_snapshot(name, str(info.sha), revision, cache_dir or constants.HF_HUB_CACHE)
    elif not snapshot or snapshot.name != info.sha:
        # Asking by the user's revision, not by its commit, records it in the cache for use offline.
        snapshot = _download(name, anchor, revision=revision, **options).parent
    return _HubFiles(name, snapshot, {file.rfilename for file in info.siblings or ()}, options)


def _is_shortened(folder: Path) -> bool:
    """As a pack keeps its checkpoint. Beside what they stand for, files of these names mean nothing."""
    pairs = [(path, path.with_suffix("")) for end in ("json", "model", "txt") for path in folder.glob(f"*.{end}.xz")]
    pairs.append((folder / "seeded.json", folder / "model.safetensors"))
    return (folder / "config.json").is_file() and any(short.is_file() and not whole.exists() for short, whole in pairs)


def _expanded(name: str, folder: Path) -> Files:
    """In a temporary folder, which lasts as long as the result."""
    from omnizoo.checkpoint.shortened import expand  # not every Python is built with lzma

    files = Files(name, Path(mkdtemp(prefix="omnizoo-")))
    weakref.finalize(files, shutil.rmtree, files.folder, ignore_errors=True)
    expand(folder, files.folder)
    return files


def _repository(name: str, cache_dir: str) -> Path:
    return Path(cache_dir).expanduser() / f"models--{name.replace('/', '--')}"


def _new_snapshot(name: str, commit: str, revision: str | None, cache_dir: str) -> Path:
    """Where a commit's files will be. The revision is recorded for use offline, as a download by it would do."""
    repository = _repository(name, cache_dir)
    with suppress(OSError):  # the cache may be read-only
        (reference := repository / "refs" / (revision or "main")).parent.mkdir(parents=True, exist_ok=True)
        reference.write_text(commit, encoding="utf-8")
    return repository / "snapshots" / commit


def _cached_snapshot(name: str, anchor: str | None, revision: str | None, cache_dir: str) -> Path | None:
    """`try_to_load_from_cache` imports the hub's whole HTTP client, which takes longer than loading a small model."""
    repository = _repository(name, cache_dir)
    reference = repository / "refs" / (revision or "main")
    commit = reference.read_text(encoding="utf-8").strip() if reference.is_file() else revision or "main"
    snapshot = repository / "snapshots" / commit
    return snapshot if ((snapshot / anchor).is_file() if anchor else snapshot.is_dir()) else None


def _download(repository: str, file: str, **options: Any) -> Path:
    from huggingface_hub import hf_hub_download

    logger.info("Downloading %s of %s", file, repository)
    try:
        return Path(hf_hub_download(repository, file, **options))
    except Exception as error:
        raise CheckpointError(f"Could not download {file} of {repository}: {error}") from error
