"""Chooses the network interface of the collectives."""

import ipaddress
import os
import socket

import psutil


def keep_to_loopback() -> None:
    """For a job on one machine. Neither library authenticates, and a cluster's modules often name an interface."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="=lo")


def point_gloo_at(address: str) -> None:
    """gloo would listen on the hostname's address, which is often 127.0.1.1. The user's own choice wins."""
    if not os.environ.get("GLOO_SOCKET_IFNAME") and (name := _interface_with(address)):
        os.environ["GLOO_SOCKET_IFNAME"] = name


def _interface_with(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        addresses = [entry.address for entry in entries if entry.family == socket.AF_INET]
        # gloo takes an interface's first address. Routed networks add a host's own to `lo`, after 127.0.0.1.
        if address in addresses and not ipaddress.ip_address(addresses[0]).is_loopback:
            return str(name)
    return None
