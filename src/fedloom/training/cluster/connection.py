"""Joins a Ray cluster, or starts one that only this machine can reach and that calls nobody."""

import logging
import os
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import psutil
import ray
from ray._private import node, ray_constants

from fedloom.errors import SettingError, quoted
from fedloom.training.cluster.settings import Ray


def join(address: str | None) -> str:
    """Connect, unless this process has. What comes back differs for each connection that it ever makes."""
    if not ray.is_initialized():
        _connect(address or os.environ.get("RAY_ADDRESS") or "local")
    elif address not in (None, "auto", "local") and not _is_joined(address):
        raise SettingError(
            f"address is {quoted(address)}, but this process has joined the Ray cluster at "
            f"{quoted(ray.get_runtime_context().gcs_address)}. Leave out address, or call ray.shutdown() first."
        )
    return connection()


def connection() -> str:
    """Empty if there is none. Ask before any other call, or Ray would start itself with its own defaults."""
    if not ray.is_initialized():
        return ""
    context = ray.get_runtime_context()
    return f"{context.get_node_id()}/{context.get_job_id()}"


def count_actors(asked: Ray, gpus: int) -> int:
    """The actors that were asked for, if the cluster's machines have room for them."""
    machines = [each["Resources"] for each in ray.nodes() if each["Alive"]]
    places = [(each.get("CPU", 0) // asked.cores, each.get("GPU", 0)) for each in machines]
    room = int(sum(min(each) if gpus else each[0] for each in places))
    if room < (asked.actors or 1):
        need = f"{asked.cores} CPU{'s' * (asked.cores > 1)}{' and a GPU' * gpus}"
        raise SettingError(
            f"The Ray cluster has room for {room} actors of {need} each, not {asked.actors or 1}. "
            "Ask for less, or add machines to it."
        )
    return asked.actors or room


@contextmanager
def private_start() -> Iterator[None]:
    """A cluster that starts in here listens on loopback, and has neither usage statistics nor a dashboard.

    Ray has no argument for two of these. It turns a loopback address into the machine's public one. And with the
    dashboard and the statistics both off, it still starts a process that asks three cloud metadata addresses.
    """
    with (
        _switched_off("RAY_USAGE_STATS_ENABLED"),
        _switched_off("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"),  # Off, it means loopback on Linux too.
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(node.Node, "start_api_server", lambda *_, **__: None),
        warnings.catch_warnings(),
    ):
        # JAX warns of every fork, though each of Ray's starts another program at once.
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)
        yield


@contextmanager
def _switched_off(variable: str) -> Iterator[None]:
    before, os.environ[variable] = os.environ.get(variable), "0"
    try:
        yield
    finally:
        if before is None:
            del os.environ[variable]
        else:
            os.environ[variable] = before


def _connect(address: str) -> None:
    if address == "local":
        with private_start():
            ray.init(address, include_dashboard=False, logging_level=logging.WARNING)
        return
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError) as error:
        raise SettingError(
            f"Cannot join a Ray cluster at {quoted(address)} ({error}). Start one with `ray start --head`, or "
            "leave out address to use this machine alone."
        ) from error


def _is_joined(address: str) -> bool:
    asked, joined = (each.rpartition(":") for each in (address, ray.get_runtime_context().gcs_address))
    return bool(asked[2] == joined[2] and _numbers_of(asked[0]) & _numbers_of(joined[0]))


def _numbers_of(host: str) -> set[str]:
    """Its IP addresses. This machine has all of its own, since Ray gives its public one for loopback."""
    try:
        found = {str(each[4][0]) for each in socket.getaddrinfo(host.strip("[]"), None)}
    except (OSError, UnicodeError):
        return set()
    own = {each.address for card in psutil.net_if_addrs().values() for each in card}
    return found | own if found & own else found
