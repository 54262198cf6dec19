"""What can be checked, and downloaded, before Ray starts."""

import errno
import socket
from collections.abc import Callable, Sequence
from pathlib import Path

from warmroute.cluster import machine
from warmroute.cluster.client import Refused, get_json
from warmroute.cluster.config import Config
from warmroute.cluster.config_fields import revealed
from warmroute.cluster.config_models import ModelConfig, vllm_option
from warmroute.cluster.errors import UserError
from warmroute.router.store.errors import StoreDown, StoreRefused

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_WEIGHTS = ["model*.safetensors"]
_ADAPTER_FILES = ["adapter_*"]
# With any of these, vLLM does not load the default weights from the default cache.
_OWN_WEIGHTS_OPTIONS = ("--load-format", "--revision", "--download-dir")


def check_machine(config: Config) -> None:
    for entry in config.models:
        check_engine(entry)
    most_gpus = sum(entry.gpus * (entry.max_workers or entry.workers) for entry in config.models)
    check_gpus(most_gpus, machine.gpu_count)
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        socket.create_server((config.host, config.port), family=family).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"port {config.port} is in use; choose another with --port") from None
        raise UserError(f"cannot listen at {config.url}: {error.strerror}") from None


def check_engine(entry: ModelConfig) -> None:
    if entry.engine and not machine.is_installed(entry.engine):
        raise UserError(
            f"the {entry.engine} engine is not installed. Install it with\n"
            f"  {machine.install_command(entry.engine)}\n"
            "or try warmroute without a model, with --engine sim."
        )
    if entry.kv_transfer and not machine.is_installed("nixl"):
        raise UserError(
            f"`kv_transfer` needs NIXL. Install it with\n  {machine.install_command('nixl')}"
        )


def check_gpus(wanted: int, gpu_count: Callable[[], int]) -> None:
    if wanted and wanted > gpu_count():
        raise UserError(
            f"too few GPUs: the workers need {wanted}, and this machine has {gpu_count()}. "
            "Lower `workers`, `max_workers`, `gpus` or `tensor_parallel`."
        )


def check_store(config: Config, say: Callable[[str], None]) -> None:
    """Creates or migrates it. One that is merely down does not stop the start."""
    from warmroute.router.store.database import Database

    name = config.store if isinstance(config.store, Path) else "in PostgreSQL"
    try:
        Database(config.store).close()
    except StoreRefused as error:
        raise UserError(f"cannot use the store {name}: {error}") from None
    except StoreDown as error:
        say(f"Named caches and stored responses must wait for the store {name}: {error}")


def chat_templates(entries: Sequence[ModelConfig]) -> dict[str, str]:
    """By the name that each one's model is served under."""
    served = [(served_names(entry), entry.chat_template) for entry in entries]
    return {name: template for names, template in served if template for name in names}


def served_names(entry: ModelConfig) -> set[str]:
    """The names of the base models that an entry's workers serve. Asks those that are attached."""
    if not entry.attach:
        return {entry.name}
    names = set()
    for url in entry.attach:
        try:
            listed = get_json(f"{url}/v1/models", key=revealed(entry.api_key))["data"]
            cards = [card for card in listed if not card["parent"]]
            known_as = [card[key] for card in cards for key in ("id", "root")]
            names.add(known_as[0])
        except OSError as error:
            locked = isinstance(error, Refused) and error.status == 401
            hint = ". Give the engine's key as `api_key`" if locked else ""
            raise UserError(
                f"cannot attach to {url}: GET /v1/models failed: {error}{hint}"
            ) from None
        except (LookupError, TypeError):
            raise UserError(f"cannot attach to {url}: its /v1/models is not vLLM's") from None
        if "model" in entry.model_fields_set and entry.model not in known_as:
            raise UserError(f"{url} serves {known_as[0]}, not {entry.model}")
    return names


def download(entry: ModelConfig, say: Callable[[str], None]) -> None:
    """Fetches a model once, with progress, before its workers each look for it."""
    folder = _fetch(entry.model, _SMALL_FILES, "the tokenizer", say)
    if entry.engine == "vllm":
        for adapter in entry.adapters.values():
            _fetch(adapter, _ADAPTER_FILES, "the weights", say)
        # `params.json` marks Mistral's layout, of which vLLM prefers other files.
        options = set(map(vllm_option, entry.vllm_args))
        if options.intersection(_OWN_WEIGHTS_OPTIONS) or (folder / "params.json").exists():
            return
    if entry.engine != "sim":
        _fetch(entry.model, _WEIGHTS, "the weights", say)


def _fetch(source: str, patterns: list[str], what: str, say: Callable[[str], None]) -> Path:
    if Path(source).is_absolute():
        return Path(source)
    from huggingface_hub import errors, snapshot_download

    try:
        try:
            folder = Path(snapshot_download(source, allow_patterns=patterns, local_files_only=True))
            if any(folder.glob(patterns[0])):
                return folder
        except errors.LocalEntryNotFoundError:
            pass
        say(f"Downloading {what} of {source}")
        return Path(snapshot_download(source, allow_patterns=patterns))
    except errors.GatedRepoError:
        raise UserError(f"{source} is gated: accept its terms and run `hf auth login`") from None
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        raise UserError(
            f"unknown model {source}: it is neither a folder nor on the Hugging Face hub. "
            "If it is private, run `hf auth login`."
        ) from None
    except Exception as error:
        raise UserError(f"cannot download {source}: {error.__cause__ or error}") from None
