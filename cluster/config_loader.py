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


def load_config(path: Path | None, flags: Mapping[str, Any]) -> Config:
    """`flags` holds the command's options that were given, under their keys' names."""
    file = YamlFile.read(path) if path else None
    data = {} if file is None or file.data is None else file.data
    if isinstance(data, dict):
        data = _with_flags(data, dict(flags), from_file=file is not None)
    try:
        return Config.model_validate(data, context=path and path.parent)
    except ValidationError as error:
        problems = [_describe(problem, file, flags) for problem in error.errors()]
        raise UserError("\n".join(list(dict.fromkeys(problems))[:_MAX_PROBLEMS])) from None


def _with_flags(data: dict[str, Any], flags: dict[str, Any], from_file: bool) -> dict[str, Any]:
    if "port" in flags:
        data = data | {"port": flags.pop("port")}
    entries = data.get("models")
    if entries is None:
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
        unused = ModelConfig.model_fields.keys() - {"chat_template"}
    elif "engine" in flags:
        unused = {key for key, engine in ENGINE_KEYS.items() if engine != flags["engine"]}
        unused.add("attach")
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
    elif file is None or (key in flags and in_model == (key != "port")):
        return f"{_flag(key)}: {message}"
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key_path)
    assert file is not None
    return ": ".join(filter(None, [file.place(key_path), name[1:], message]))
