"""Finding the installed plugins, and the one that claims a checkpoint."""

import inspect
import logging
import threading
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import pluggy

from omnizoo.checkpoint import Checkpoint
from omnizoo.checkpoint.gguf.checkpoint import GgufCheckpoint
from omnizoo.fields import unknown_name
from omnizoo.kernels import Kernels
from omnizoo.log import logger
from omnizoo.plugin import hooks
from omnizoo.plugin.config_keys import caller_contract
from omnizoo.plugin.family import Family
from omnizoo.plugin.gguf import fit_to_gguf
from omnizoo.types import CheckpointError, InputError

_DECLINING = (CheckpointError, InputError, KeyError)
"""How a plugin says that it cannot run a checkpoint. Any other error is a fault of its own."""

_registered: dict[str, object] = {}


def register_plugin(name: str, plugin: object | None) -> None:
    """Offer a module or object with hooks as if it were installed, to engines made from now on. None withdraws it."""
    if plugin is None:
        _registered.pop(name, None)
    else:
        _registered[name] = plugin


@dataclass(frozen=True, kw_only=True)
class FoundPlugin:
    name: str
    origin: str
    models: tuple[str, ...] = ()
    contract: tuple[int, ...] = ()
    fault: str | None = None
    """Why it was skipped."""
    path: Path | None = None
    """Of the module that defines it."""


class Plugins:
    """All plugins of this environment. One that is broken is reported and skipped."""

    def __init__(self) -> None:
        self._manager = pluggy.PluginManager("omnizoo")
        self._manager.add_hookspecs(hooks)
        self.registered = dict(_registered)
        self.found = [self._load(name, "registered", plugin) for name, plugin in self.registered.items()]
        for entry in sorted(metadata.entry_points(group="omnizoo"), key=lambda entry: entry.name):
            if entry.name not in _registered:
                origin = f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value
                self.found.append(self._load(entry.name, origin, entry))

    def family(self, checkpoint: Checkpoint, plugin: str | None = None) -> Family:
        return self.claim(checkpoint, plugin)[1]

    def claim(self, checkpoint: Checkpoint, plugin: str | None = None) -> tuple[FoundPlugin, Family]:
        """The plugin that serves the checkpoint, with its family. What the others say of it is left unsaid."""
        usable = {found.name: found for found in self.found if found.fault is None}
        if plugin is not None and plugin not in usable:
            if skipped := next((found for found in self.found if found.name == plugin), None):
                raise InputError(f"The plugin {plugin} was skipped: {skipped.fault}")
            raise unknown_name("plugin", plugin, usable)
        claims: dict[str, Family] = {}
        errors: dict[str, BaseException] = {}
        said: dict[str, list[logging.LogRecord]] = {}
        for name, hook in self._hooks("omnizoo_family", [*usable] if plugin is None else [plugin]):
            before = caller_contract.set(usable[name].contract)
            try:
                with _withholding() as said[name]:
                    claims.update((name, family) for family in hook(checkpoint=checkpoint))
            except (Exception, SystemExit) as error:
                errors[name] = error
            finally:
                caller_contract.reset(before)
        if len(claims) > 1:
            raise CheckpointError(
                f"The plugins {' and '.join(sorted(claims))} each claim {checkpoint.files.name}. "
                f"Choose one with plugin={min(claims)!r}."
            )
        if not claims:
            faults = (_as_checkpoint_error(name, checkpoint, error) for name, error in errors.items())
            raise next(faults, None) or CheckpointError(self._explain_unclaimed(checkpoint, plugin))
        ((name, family),) = claims.items()
        for record in said[name]:
            logger.handle(record)
        for other, raised in errors.items():
            level = logging.DEBUG if isinstance(raised, _DECLINING) else logging.WARNING
            logger.log(level, "%s", _as_checkpoint_error(other, checkpoint, raised))
        if isinstance(checkpoint, GgufCheckpoint):
            family = fit_to_gguf(family, checkpoint)
        return usable[name], _as_meant(family, usable[name].contract)

    def kernels(self, request: hooks.KernelRequest) -> Kernels | None:
        return next(iter(self._manager.hook.omnizoo_kernels(request=request)), None)

    def _hooks(self, hook: str, names: list[str]) -> Iterator[tuple[str, Any]]:
        """The hook of each plugin alone, so that an answer or a failure can be put down to it."""
        for name in names:
            others = [plugin for other, plugin in self._manager.list_name_plugin() if other != name]
            yield name, self._manager.subset_hook_caller(hook, others)

    def _load(self, name: str, origin: str, source: object) -> FoundPlugin:
        try:
            plugin = source.load() if isinstance(source, metadata.EntryPoint) else source
            # Ask for the contract first: a newer plugin's hooks would otherwise look misspelt.
            info = _describe(plugin)
            fault = _contract_fault(info) or _hook_fault(plugin, name)
            if fault is None:
                self._manager.register(plugin, name)
                file = getattr(inspect.getmodule(plugin), "__file__", None)
                path, contract = Path(file) if file else None, tuple(info.contract)
                return FoundPlugin(name=name, origin=origin, models=info.models, contract=contract, path=path)
        except (Exception, SystemExit) as error:
            fault = f"{type(error).__name__}: {error}"
            if isinstance(error, ImportError) and error.name in ("omnizoo.plugin", "omnizoo.layers"):
                fault += ". If the name is spelt right, it belongs to a newer contract: upgrade omnizoo"
        logger.warning("Skipping the plugin %s (%s): %s", name, origin, fault)
        return FoundPlugin(name=name, origin=origin, fault=fault)

    def _explain_unclaimed(self, checkpoint: Checkpoint, plugin: str | None) -> str:
        architectures = ", ".join(checkpoint.config.get("architectures") or ["none given"])
        what = f"{checkpoint.files.name} (model_type {checkpoint.model_type!r}, architecture {architectures})"
        lines = [f"The plugin {plugin} does not serve {what}." if plugin else f"No installed plugin serves {what}."]
        hints = tomllib.loads(resources.files("omnizoo.plugin").joinpath("hints.toml").read_text(encoding="utf-8"))
        hint = hints.get(str(checkpoint.model_type))
        if hint and "needs_key" in hint and hint["needs_key"] not in checkpoint.config:
            hint = None
        if hint and not any(found.name == hint["plugin"] and not found.fault and not plugin for found in self.found):
            lines.append(
                f"It is {hint['model']}, served by omnizoo-{hint['plugin'].replace('_', '-')}. "
                f"Install that from a checkout of omnizoo: pip install ./plugins/{hint['plugin']}"
            )
        else:
            lines.append("None is known for it. `omnizoo plugins` lists the models that are served.")
        lines += [f"The plugin {found.name} was skipped: {found.fault}" for found in self.found if found.fault]
        return "\n".join(lines)


@contextmanager
def _withholding() -> Iterator[list[logging.LogRecord]]:
    """Keeps back what this thread logs, except what a `Checkpoint` says once, to whoever asks first."""
    records, thread = list[logging.LogRecord](), threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        if threading.get_ident() != thread or record.module == "checkpoint":
            return True
        records.append(record)
        return False

    logger.addFilter(passes)
    try:
        yield records
    finally:
        logger.removeFilter(passes)


def _as_meant(family: Family, contract: tuple[int, ...]) -> Family:
    """Under contract 1.0 the core capped no logits, so a decoder module's `logits` has done that itself."""
    if contract == (1, 0) and family.decoder_module is not None and family.decoder.logit_soft_cap:
        return replace(family, decoder=replace(family.decoder, logit_soft_cap=None))
    return family


def _describe(plugin: object) -> hooks.PluginInfo:
    if not hasattr(plugin, "omnizoo_plugin"):
        raise AttributeError("it lacks the hook omnizoo_plugin, which every plugin needs")
    info = plugin.omnizoo_plugin()
    if not isinstance(info, hooks.PluginInfo):
        raise TypeError(f"omnizoo_plugin must return a PluginInfo, not {info!r}")
    if not isinstance(info.contract, tuple | list) or [type(number) for number in info.contract] != [int, int]:
        raise TypeError(f"PluginInfo.contract must be two integers, such as {hooks.CONTRACT}, not {info.contract!r}")
    if isinstance(info.models, str):
        raise TypeError(f"PluginInfo.models must be a tuple of names, such as {(info.models,)!r}")
    return info


def _contract_fault(info: hooks.PluginInfo) -> str | None:
    (major, minor), (our_major, our_minor) = info.contract, hooks.CONTRACT
    if major == our_major and minor <= our_minor:
        return None
    outdated = "omnizoo" if (major, minor) > hooks.CONTRACT else "the plugin"
    return f"it needs contract {major}.{minor} and this core offers {our_major}.{our_minor}: upgrade {outdated}"


def _hook_fault(plugin: object, name: str) -> str | None:
    """Finds the hooks that would never be called. Raises for one with an argument that it will not be given."""
    trial = pluggy.PluginManager("omnizoo")
    trial.add_hookspecs(hooks)
    known = set(vars(trial.hook))
    trial.register(plugin, name)
    for hook, caller in vars(trial.hook).items():
        implementations = caller.get_hookimpls()
        if hook not in known and not all(implementation.optionalhook for implementation in implementations):
            return str(unknown_name("hook", hook, known))
        if hook in known and hasattr(plugin, hook) and not implementations:
            return f"its {hook} lacks the decorator @hookimpl"
    return None


def _as_checkpoint_error(plugin: str, checkpoint: Checkpoint, error: BaseException) -> CheckpointError:
    if isinstance(error, CheckpointError):
        return error
    if isinstance(error, KeyError):
        reason = f"its config files lack the key {error}"
    else:
        reason = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    wrapped = CheckpointError(f"The plugin {plugin} could not read {checkpoint.files.name}: {reason}")
    wrapped.__cause__ = error
    return wrapped
