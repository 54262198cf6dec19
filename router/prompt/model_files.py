"""A model's tokenizer files, read the way transformers reads them but without importing it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

# The contents of a `tokenizer.json`.
Spec = dict[str, Any]

_PATTERNS = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
_NAMED_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


@dataclass(frozen=True)
class ModelFiles:
    # The pipelines that an engine may run, the likeliest first.
    specs: list[Spec]
    # By name: `default`, and for a few models `tool_use`.
    templates: dict[str, str]
    # `bos_token` and the like, which templates can print.
    named_tokens: dict[str, str]
    stop_tokens: list[int]

    @classmethod
    def load(cls, model_source: str) -> "ModelFiles":
        folder = _folder(model_source)
        spec = _read(folder / "tokenizer.json")
        if not spec:
            raise ValueError(f"{model_source} has no tokenizer.json")
        config = _read(folder / "tokenizer_config.json")
        if "added_tokens_decoder" not in config:
            config |= _read(folder / "special_tokens_map.json")
        added = {token["id"]: token for token in spec["added_tokens"]}
        for number, token in config.get("added_tokens_decoder", {}).items():
            added[int(number)] = {"id": int(number), **token}
        spec |= {"added_tokens": [added[number] for number in sorted(added)]}
        spec |= {"truncation": None, "padding": None}
        rebuilt = spec | _rebuilt_stages(spec, config)
        stop = _read(folder / "generation_config.json").get("eos_token_id")
        return cls(
            specs=[spec] if rebuilt == spec else [rebuilt, spec],
            templates=_templates(folder, config.get("chat_template")),
            named_tokens={
                f"{name}_token": token if isinstance(token, str) else token["content"]
                for name in _NAMED_TOKENS
                if (token := config.get(f"{name}_token"))
            },
            stop_tokens=[stop] if isinstance(stop, int) else stop or [],
        )


def _folder(model_source: str) -> Path:
    if Path(model_source).is_dir():
        return Path(model_source)
    # Slow to import, and needless for a folder.
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    # A start with the files at hand should need no network.
    with suppress(LocalEntryNotFoundError):
        cached = Path(
            snapshot_download(model_source, allow_patterns=_PATTERNS, local_files_only=True)
        )
        config = _read(cached / "tokenizer_config.json")
        has_template = _templates(cached, config.get("chat_template"))
        if config and has_template and (cached / "tokenizer.json").exists():
            return cached
    with disable_progress_bars():
        return Path(snapshot_download(model_source, allow_patterns=_PATTERNS))


def _read(path: Path) -> dict[str, Any]:
    return msgspec.json.decode(path.read_bytes(), type=dict[str, Any]) if path.exists() else {}


def _templates(folder: Path, configured: str | list[dict[str, str]] | None) -> dict[str, str]:
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        paths["default"] = default
    if paths:
        return {name: path.read_text(encoding="utf-8") for name, path in paths.items()}
    if isinstance(configured, str):
        return {"default": configured}
    return {entry["name"]: entry["template"] for entry in configured or []}


def _rebuilt_stages(spec: Spec, config: dict[str, Any]) -> Spec:
    """For some tokenizer classes, transformers keeps the file's vocabulary but not its stages."""
    name = (config.get("tokenizer_class") or "").removesuffix("Fast")
    prefix_space = config.get("add_prefix_space")
    if name == "GPT2Tokenizer":
        stage = {"type": "ByteLevel", "trim_offsets": True, "use_regex": True}
        stage["add_prefix_space"] = bool(prefix_space)
    elif name == "LlamaTokenizer" and spec["model"].get("byte_fallback"):
        scheme = "never" if prefix_space is False else "always" if config.get("legacy") else "first"
        stage = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    else:
        return {}
    return {"normalizer": None, "pre_tokenizer": stage}
