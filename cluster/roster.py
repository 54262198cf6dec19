"""Which workers a fleet should have: those configured, as scaling has left them."""

import re
from pathlib import Path

from pydantic import BaseModel

from warmroute.cluster.config import Config
from warmroute.cluster.config_models import ModelConfig


def groups(config: Config) -> dict[str, ModelConfig]:
    """The entries of `models`, by the name that their workers' names start with. Each attached
    engine is a group of its own."""
    found: dict[str, ModelConfig] = {}

    def add(wanted: str, entry: ModelConfig) -> None:
        # A name goes into a reply header, a file's name and a Serve application's.
        name = re.sub(r"[^A-Za-z0-9.:_-]+", "-", wanted)[-76:]
        while name in found:
            name += f".{len(found)}"
        found[name] = entry

    for entry in config.models:
        for url in entry.attach:
            add(url.partition("://")[2], entry.model_copy(update={"attach": [url]}))
        if not entry.attach:
            add(entry.group or Path(entry.name).name, entry)
    return found


class Roster(BaseModel):
    """Ray's head keeps it, so it outlives the routers."""

    # For each group that has been scaled: its `workers` at the time, and its number now.
    scaled: dict[str, tuple[int, int]] = {}
    # The version that Serve was last given for each worker.
    deployed: dict[str, str] = {}

    def counts(self, config: Config) -> dict[str, int]:
        """By launched group. A new `workers` in the configuration overrides earlier scaling."""
        counts = {}
        for group, entry in groups(config).items():
            if not entry.attach:
                configured, count = self.scaled.get(group, (0, 0))
                count = count if configured == entry.workers else entry.workers
                counts[group] = min(count, entry.max_workers or count)
        return counts

    def workers(self, config: Config) -> dict[str, ModelConfig]:
        """Each worker's name, with what it launches or attaches to."""
        counts = self.counts(config)
        workers: dict[str, ModelConfig] = {}
        for group, entry in groups(config).items():
            names = [group] if entry.attach else [f"{group}-{n}" for n in range(counts[group])]
            workers |= dict.fromkeys(names, entry)
        return workers
