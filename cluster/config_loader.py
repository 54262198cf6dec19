"""Makes one validated Config from a YAML file and the flags that override it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from warmroute.cluster.config import Config
from warmroute.cluster.config_fields import KeyProblem
from warmroute.cluster.config_models import ATTACH_KEYS, ENGINE_KEYS, ModelConfig
from warmroute.cluster.errors import UserError
from warmroute.cluster.yaml_file import KeyPath, YamlFile

_MAX_PROBLEMS = 10
_TOP_LEVEL_FLAGS = ("port", "routers")
# Serve's own proxy has 8000.
_CLUSTER_DEFAULTS = {"host": "0.0.0.0", "port": 8080}


def load_config(path: Path | None, flags: Mapping[str, Any]) -> Config:
    """`flags` holds the command's options under their keys' names, with None for those left out."""
    flags = {key: value for key, value in flags.items() if value is not None}
    file = YamlFile.read(path) if path else None
    data = {} if file is None or file.data is None else file.data
    if isinstance(data, dict):
        data = _with_flags(data, dict(flags), from_file=file is not None)
    return _validate(data, path, file, flags)


def load_cluster_config(source: Path | dict[str, Any]) -> Config:
    """For a Ray cluster, where the machine that reads it says nothing of those that will run it."""
    path = source if isinstance(source, Path) else None
    file = YamlFile.read(path) if path else None
    data = file.data if file else source
    if isinstance(data, dict):
        data = {key: value for key, value in data.items() if value is not None}
        if missing := [
            f"`{key}`" for key in ("models", "secret", "store", "tenants") if key not in data
        ]:
            raise UserError(f"a fleet on a cluster needs {', '.join(missing)} in its configuration")
        data = _CLUSTER_DEFAULTS | data
        if isinstance(data["models"], list):
            data["models"] = [_with_cluster_defaults(entry) for entry in data["models"]]
    config = _validate(data, path, file, {})
    if config.routers > 1 and isinstance(config.store, Path):
        raise UserError("store: routers on several machines need PostgreSQL, and not a file")
    return config


def _with_cluster_defaults(entry: Any) -> Any:
    if not isinstance(entry, dict) or entry.get("attach"):
        return entry
    entry = {"engine": "vllm", "workers": 1} | {k: v for k, v in entry.items() if v is not None}
    if str(entry["engine"]).lower() == "vllm":
        entry.setdefault("gpus", entry.get("tensor_parallel", 1))
    return entry


def _validate(
    data: Any, path: Path | None, file: YamlFile | None, flags: Mapping[str, Any]
) -> Config:
    try:
        return Config.model_validate(data, context=path and path.parent)
    except ValidationError as error:
        problems = [_describe(problem, file, flags) for problem in error.errors()]
        raise UserError("\n".join(list(dict.fromkeys(problems))[:_MAX_PROBLEMS])) from None


def _with_flags(data: dict[str, Any], flags: dict[str, Any], from_file: bool) -> dict[str, Any]:
    data = data | {key: flags.pop(key) for key in _TOP_LEVEL_FLAGS if key in flags}
    entries = data.get("models")
    if entries is None or (flags and entries == []):
        entries = [{}]
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        return data  # The schema will say what is wrong with it.
    if len(entries) > 1 and (single := flags.keys() & ATTACH_KEYS):
        raise UserError(f"{_flag(min(single))}: the file has several models, so set it there")

    # Paths in flags start from the working folder, and not from the file's.
    if "chat_template" in flags:
        flags["chat_template"] = os.path.abspath(os.path.expanduser(flags["chat_template"]))
    if from_file and os.path.isdir(flags.get("model", "")):
        flags["model"] = os.path.abspath(flags["model"])

    any_launched = not all(entry.get("attach") for entry in entries)
    models = [
        entry if entry.get("attach") and any_launched else _kept(entry, flags) | flags
        for entry in entries
    ]
    return data | {"models": models}


def _kept(entry: dict[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """An entry without the keys that the flags' choice of engine leaves no use for."""
    unused = set()
    if "attach" in flags:
        unused = ModelConfig.model_fields.keys() - {"chat_template", "api_key"}
    elif "engine" in flags:
        unused = {key for key, engine in ENGINE_KEYS.items() if engine != flags["engine"]}
        unused |= {"attach", "api_key"}
    return {key: value for key, value in entry.items() if key not in unused}


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _describe(problem: ErrorDetails, file: YamlFile | None, flags: Mapping[str, Any]) -> str:
    key_path: KeyPath = problem["loc"]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, KeyProblem):
        key_path += cause.key_path
    message = str(cause or problem["msg"])
    if cause is None and isinstance(problem["input"], str) and key_path != ("tenants",):
        message += f", not {problem['input'][:60]!r}"

    in_model = key_path[:1] == ("models",) and len(key_path) > 2
    key = str(key_path[2] if in_model else key_path[0] if key_path else "")
    if not in_model and len(key_path) == 1 and key in ModelConfig.model_fields:
        message = "belongs in an entry of the `models` list"
    elif (file is None and flags) or (key in flags and in_model != (key in _TOP_LEVEL_FLAGS)):
        return f"{_flag(key)}: {message}"
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key_path)
    return ": ".join(filter(None, [file.place(key_path) if file else "", name[1:], message]))
