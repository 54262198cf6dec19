"""Every use of Ray's private API. It is why Ray is pinned to one minor version."""

import asyncio
import functools
import socket
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any


def visible_gpu_count() -> int:
    from ray._private.resource_and_label_spec import ResourceAndLabelSpec

    # Counting TPUs would ask a cloud's metadata server.
    manager, count = ResourceAndLabelSpec._get_current_node_accelerator(None, {"TPU": 0})
    return count if manager and manager.get_resource_name() == "GPU" else 0


def leave_out_ray_services() -> None:
    """Call before `ray.init`, which has no option for any of this."""
    from ray._private import utils
    from ray._private.node import Node

    # Even with the dashboard and usage reports off, this server asks three clouds who we are.
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    # One machine has no use for an autoscaler, nor for logs relayed between machines.
    Node.start_monitor = lambda _: None  # type: ignore[method-assign]
    Node.start_log_monitor = lambda _: None  # type: ignore[method-assign]
    # Ray's agent then runs without its metrics exporter and its job server on a fixed port.
    utils.get_dashboard_dependency_error = ImportError


def keep_replica_on_loopback() -> None:
    """Call in a replica's constructor. Its gRPC server for handles binds every interface."""
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port_to_grpc_server(
        server, "127.0.0.1:0"
    )


def leave_out_proxy() -> None:
    """Serve's controller calls this as it starts. With direct ingress it would run a proxy even
    though told not to: one more process, and a second, slower way in."""
    from ray.serve._private import controller
    from ray.serve.config import ProxyLocation

    vars(controller)["ProxyLocation"] = SimpleNamespace(HeadOnly=ProxyLocation.Disabled)


def listen_without_proxy(app: Any) -> None:
    """Call in the ingress replica's constructor, to have its HTTP server call the ASGI `app` with
    nothing between: neither Serve's proxy nor its work on each request (ids, metrics, queues)."""
    from ray.serve._private import http_util, replica

    vars(replica)["ProxyLocation"] = SimpleNamespace(Disabled=object())
    # Without SO_REUSEADDR, a predecessor's closed connections hold the port for a minute. Serve
    # sets it only along with SO_REUSEPORT, which would let two fleets share a port unawares.
    vars(http_util)["set_socket_reuse_port"] = lambda listener: listener.setsockopt(
        socket.SOL_SOCKET, socket.SO_REUSEADDR, 1
    )

    def start_server(_: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs["enable_so_reuseport"] = True
        return http_util.start_asgi_http_server(app, *args, **kwargs)

    vars(http_util)["_apply_middlewares"] = lambda app, _: app
    vars(replica)["start_asgi_http_server"] = start_server


def versioned(deployment: Any, version: int) -> Any:
    """Serve replaces a deployment's replicas at every deploy, unless its version is the same."""
    return deployment.options(version=str(version), _internal=True)


class ReplicaFollower:
    """Calls `on_change` with the running replicas' metadata whenever Serve's controller says that
    they have changed."""

    def __init__(self, application: str, on_change: Callable[[list[dict[str, Any]]], None]) -> None:
        self._application = application
        self._on_change = on_change
        self._running: dict[str, Any] = {}
        self._poller: Any = None

    def follow(self, deployments: Collection[str]) -> None:
        from ray.serve._private.common import DeploymentID
        from ray.serve._private.long_poll import LongPollClient, LongPollNamespace
        from ray.serve.context import _get_global_client

        # A poller would notice a new key only when its current poll ends.
        self.stop()
        self._running = {name: self._running.get(name, ()) for name in deployments}
        self._announce()
        client = _get_global_client()
        assert client is not None
        listeners: dict[Any, Any] = {
            (LongPollNamespace.DEPLOYMENT_TARGETS, DeploymentID(name, self._application)): (
                functools.partial(self._update, name)
            )
            for name in deployments
        }
        loop = asyncio.get_running_loop()
        self._poller = LongPollClient(client._controller, listeners, loop, client_id="warmroute")

    def stop(self) -> None:
        if self._poller:
            self._poller.stop()

    def _update(self, deployment: str, targets: Any) -> None:
        if deployment in self._running:
            self._running[deployment] = targets.running_replicas
            self._announce()

    def _announce(self) -> None:
        running = self._running.values()
        self._on_change([info.replica_metadata for infos in running for info in infos])
