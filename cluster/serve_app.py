"""The builder for `serve deploy` and `serve run` on a Ray cluster. docs/operations.md has more."""

from pathlib import Path
from typing import Any

from ray import serve

from warmroute.cluster.application import routers
from warmroute.cluster.blueprint import Blueprint
from warmroute.cluster.config_loader import load_cluster_config
from warmroute.cluster.preflight import chat_templates


def build(args: dict[str, Any]) -> serve.Application:
    """`args` is the configuration, or `{"config": PATH}` for a file that holds it."""
    config = load_cluster_config(Path(args["config"]) if args.keys() == {"config"} else args)
    templated = [entry for entry in config.models if entry.chat_template]
    return routers(Blueprint(config, chat_templates(templated)))
