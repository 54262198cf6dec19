"""Which workers a fleet should have: those configured, as scaling and restarts have left them."""

import re
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from warmroute.cluster.config import Config
from warmroute.cluster.config_models import ModelConfig


class Roster(BaseModel, frozen=True):
    """Serve keeps it for the router, so it outlives the router's replica."""

    # Rises with every change.
    serial: int = 0
    # For each entry of the configuration's `models`, the workers to launch.
    counts: list[int]
    # For each worker that has been restarted, the serial at which it last was.
    versions: dict[str, int] = {}

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(counts=[entry.workers for entry in config.models])

    def changed(self, **fields: object) -> Self:
        return self.model_copy(update=fields | {"serial": self.serial + 1})

    def workers(self, config: Config) -> dict[str, ModelConfig | str]:
        """Each worker's name, with what it launches or the URL that it attaches to."""
        workers: dict[str, ModelConfig | str] = {}
        stems: set[str] = set()

        def stem(wanted: str) -> str:
            # A name goes into a reply header, a file's name and a deployment's.
            name = re.sub(r"[^A-Za-z0-9.:_-]+", "-", wanted)[-76:]
            # One model's count must not change the names of another's workers.
            while name in stems:
                name += f".{len(stems)}"
            stems.add(name)
            return name

        for entry, count in zip(config.models, self.counts, strict=True):
            workers |= {stem(url.partition("://")[2]): url for url in entry.attach}
            if not entry.attach:
                name = stem(Path(entry.name).name)
                workers |= {f"{name}-{index}": entry for index in range(count)}
        return workers
