"""The process behind `warmroute up`: it starts the fleet, then reports what happens to it."""

import asyncio
import json
import os
import secrets
import shlex
import time
import traceback
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
import psutil
from pydantic import SecretStr

from warmroute.cluster import ADMIN_KEY_VARIABLE, DEFAULT_PORT, preflight
from warmroute.cluster.blueprint import Blueprint
from warmroute.cluster.client import get_json
from warmroute.cluster.config import Config
from warmroute.cluster.config_fields import revealed
from warmroute.cluster.data_folder import kept_secret
from warmroute.cluster.deployments import APPLICATION, start_failure, worker_application
from warmroute.cluster.errors import UserError
from warmroute.cluster.local_ray import RayProcesses, start_ray
from warmroute.cluster.logs import LogFollower
from warmroute.cluster.roster import Roster
from warmroute.cluster.supervisor import join_supervisor, leave

_PROGRESS_EVERY_S = 10


class Driver:
    def __init__(self, config: Config, folder: Path) -> None:
        self._config = config
        self._admin_key = revealed(config.admin_key)
        self._folder = folder
        self._log_folder = folder / "logs"
        self._log_folder.mkdir()
        self._logs = LogFollower(self._log_folder)
        self._started_s = psutil.Process().create_time()
        # The router and the workers that were up at the last look.
        self._up: set[str] = set()

    def run(self) -> None:
        chat_templates = self._prepare()
        self._say("Starting Ray")
        # Ray's start is mostly waiting, and the store's is mostly imports.
        with ThreadPoolExecutor() as threads:
            store_checked = threads.submit(preflight.check_store, self._config, self._say)
            start_ray(self._config, self._folder)
            store_checked.result()
        self._ray = RayProcesses()
        click.echo(self._welcome(self._deploy(chat_templates)))
        while True:
            time.sleep(1)
            self._look()

    def _prepare(self) -> dict[str, str]:
        """Returns the chat templates, by the name that each one's model is served under."""
        preflight.check_machine(self._config)
        if not self._config.secret:
            # Only the tenants' salts must be the same in the next run.
            secret = kept_secret() if self._config.tenants else secrets.token_hex(32)
            self._config.secret = SecretStr(secret)
        chat_templates = preflight.chat_templates(self._config.models)
        for entry in self._config.models:
            if not entry.attach:
                preflight.download(entry, self._say)
        # vLLM may need files that we do not know of. The built-in engine now has all of its own.
        if all(entry.engine in ("sim", "torch") for entry in self._config.models):
            os.environ["HF_HUB_OFFLINE"] = "1"
        return chat_templates

    def _deploy(self, chat_templates: dict[str, str]) -> dict[str, Any]:
        """Returns the fleet's status, once every router and worker serves."""
        from ray import serve

        from warmroute.cluster.application import routers
        from warmroute.cluster.crew import Crew

        for entry in self._config.models:
            if entry.attach:
                self._say(f"Attaching to {', '.join(entry.attach)}")
            else:
                workers = "worker" if entry.workers == 1 else "workers"
                self._say(f"Starting {entry.workers} {entry.engine} {workers} for {entry.name}")
        blueprint, roster = Blueprint(self._config, chat_templates, self._log_folder), Roster()
        # The leading router would do this too, but only once it has started.
        asyncio.run(Crew(APPLICATION, blueprint).apply(roster))
        serve.run_many(
            [serve.RunTarget(routers(blueprint), APPLICATION, route_prefix=None)],
            wait_for_ingress_deployment_creation=False,
            wait_for_applications_running=False,
        )
        names = roster.deployed.keys()
        progress_at_s = time.monotonic() + _PROGRESS_EVERY_S
        while True:
            time.sleep(0.2)
            status = self._look()
            _check_started(names)
            # Another region's model has no workers here.
            models = [model for model in status["models"] if model["workers"]] if status else []
            for model in models:
                if model["problem"]:
                    raise UserError(f"cannot read prompts for {model['name']}: {model['problem']}")
            # An engine's data-parallel ranks are workers of their own, behind one URL.
            engines = {w["url"] for model in models for w in model["workers"] if w["usable"]}
            serves = len(engines) >= len(names) and all(model["ready"] for model in models)
            if status and serves and _routers_run(self._config):
                return status
            if time.monotonic() > progress_at_s:
                progress_at_s += _PROGRESS_EVERY_S
                for name in sorted(names - self._up):
                    self._say(f"{name}: {self._logs.latest.get(name, 'starting')[:120]}")

    def _look(self) -> dict[str, Any] | None:
        """Reports what has changed, and returns the router's status if it answers."""
        for news in self._ray.look():
            self._say(news)
        status: dict[str, Any] | None = None
        up = self._up - {"router"}
        states = {"router": "down"}
        with suppress(OSError):
            status = get_json(f"{self._config.url}/status", 30, self._admin_key)
            workers = [worker for model in status["models"] for worker in model["workers"]]
            up = {"router"} | {worker["name"] for worker in workers if worker["usable"]}
            states |= {worker["name"]: worker["state"] for worker in workers}
        for alert in self._logs.new_alerts():
            self._say(alert)
        for name in sorted(up ^ self._up):
            self._say(f"{name} is {'up' if name in up else states.get(name, 'stopped')}")
        self._up = up
        return status

    def _welcome(self, status: dict[str, Any]) -> str:
        config = self._config
        if not status["models"]:
            return f"{self._stamp()}Ready at {config.url}, for `warmroute worker` to join"
        model = status["models"][0]["name"]
        body = {
            "model": model,
            "messages": [{"role": "user", "content": "What is the capital of France?"}],
            "max_tokens": 32,
            "temperature": 0,
        }
        host = urlsplit(config.url).hostname
        options = "" if host == "127.0.0.1" else f" --host {host}"
        options += "" if config.port == DEFAULT_PORT else f" --port {config.port}"
        simulated = any(entry.engine == "sim" and entry.name == model for entry in config.models)
        everywhere = "" if host == config.host else ", and at this machine's other addresses"
        key = '-H "Authorization: Bearer $API_KEY" ' if config.tenants else ""
        admin = f"{ADMIN_KEY_VARIABLE}=... " if config.admin_key else ""
        return (
            f"{self._stamp()}Ready at {config.url}{everywhere}\n\n"
            f"curl {shlex.quote(config.url + '/v1/chat/completions')} {key}"
            f"-H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}\n\n"
            + ("The sim engine runs no model, so its text means nothing.\n" if simulated else "")
            + ("Set API_KEY to one of a tenant's keys.\n" if config.tenants else "")
            + f"`{admin}warmroute status{options}` shows the workers. "
            f"Logs are in {self._log_folder}.\n"
            "Ctrl-C stops everything."
        )

    def _stamp(self) -> str:
        return f"[{time.time() - self._started_s:5.1f} s] "

    def _say(self, text: str) -> None:
        # The fleet outlives a reader of its output, such as `head`.
        with suppress(OSError):
            click.echo(self._stamp() + text)


def _routers_run(config: Config) -> bool:
    from ray import serve

    return config.routers == 1 or serve.status().applications[APPLICATION].status == "RUNNING"


def _check_started(workers: Collection[str]) -> None:
    from ray import serve

    parts = {worker_application(APPLICATION, name): name for name in workers}
    for application, overview in serve.status().applications.items():
        if cause := start_failure(overview):
            raise UserError(f"{parts.get(application, 'router')} did not start: {cause}")


def main() -> None:
    config, folder = join_supervisor()
    try:
        Driver(config, folder).run()
    except UserError as error:
        leave(folder, error.show)
    except Exception:
        leave(folder, traceback.print_exc)


if __name__ == "__main__":
    main()
