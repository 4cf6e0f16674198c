"""Chooses the network interface on which gloo reaches ranks on other hosts.

By itself gloo advertises the address of the host's name, which Debian and Ubuntu map to 127.0.1.1.
"""

import ipaddress
import socket

import torch.distributed as dist


def gloo_interface(store: dist.Store, store_host: str, rank: int, ranks: int) -> str | None:
    """Return the name of the interface that reaches the rendezvous, or None if there is no telling.

    On the rendezvous' own host that may be loopback. A rank there takes the interface that reaches another host.
    """
    own = _address_toward(store_host)
    store.set(f"address/{rank}", own)
    if _is_loopback(own):
        others = (store.get(f"address/{other}").decode() for other in range(ranks))
        if remote := next((address for address in others if address and not _is_loopback(address)), None):
            own = _address_toward(remote)
    return _interface_with(own)


def _is_loopback(address: str) -> bool:
    return bool(address) and ipaddress.ip_address(address).is_loopback


def _address_toward(host: str) -> str:
    """Return the local address from which packets would go to `host`, or "" if none would. No packet is sent."""
    try:
        family, kind, _, _, address = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))  # IPv4 first
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return probe.getsockname()[0]
    except OSError:
        return ""


def _interface_with(address: str) -> str | None:
    import psutil

    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if any(each.address == address for each in own)), None)
