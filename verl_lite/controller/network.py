"""Which of a node's interfaces the collectives use, and the report for ranks that cannot reach each other."""

import os
import socket
from dataclasses import dataclass

import psutil

from verl_lite.errors import name_ranks

# These go from the driver to the workers of any cluster.
FORWARDED = ("NCCL_", "GLOO_", "HF_", "VLLM_", "TORCH", "PYTORCH_", "TRITON_", "TRANSFORMERS_")
# These name a node's own hardware, so a value that the node already has stays.
NODE_SPECIFIC = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_IB_HCA")
NEVER_FORWARDED = ("VLLM_HOST_IP", "NCCL_HOSTID")


@dataclass(frozen=True)
class Endpoint:
    """A node as its workers see it. `interfaces` maps each name to its addresses."""

    host: str
    address: str
    settings: dict[str, str | None]
    interfaces: dict[str, list[str]]


def forwarded_variables() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if k.startswith(FORWARDED) and k not in NEVER_FORWARDED}


def adopt_variables(forwarded: dict[str, str], address: str) -> None:
    """In a worker. gloo would bind whatever the host's name resolves to, which on Debian is 127.0.1.1."""
    os.environ.update({k: v for k, v in forwarded.items() if k not in NODE_SPECIFIC or k not in os.environ})
    os.environ.setdefault("VLLM_HOST_IP", address)
    holder = next((name for name, addresses in _interfaces().items() if address in addresses), None)
    if holder:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", holder)


def listen_on(address: str) -> socket.socket:
    """torch's store would listen on every interface, so it is handed a socket that is bound to this one."""
    return socket.create_server(
        (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET, backlog=4096
    )


def endpoint(host: str, address: str) -> Endpoint:
    return Endpoint(host, address, {name: os.environ.get(name) for name in NODE_SPECIFIC[:2]}, _interfaces())


def explain_bad_network(endpoints: dict[range, Endpoint], device: str) -> str:
    lines = ["The ranks could not complete their first all-reduce, so no model was loaded. Their nodes:"]
    for ranks, node in endpoints.items():
        settings = ", ".join(f"{name}={value or '(not set)'}" for name, value in node.settings.items())
        present = ", ".join(f"{name} ({' '.join(addresses[:2])})" for name, addresses in node.interfaces.items())
        lines += [f"  {name_ranks(list(ranks))} on {node.host} ({node.address}): {settings}", f"    it has {present}"]
    lines.append(
        "Export GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME with an interface on which the nodes reach each other, and "
        "check that no firewall stands between them."
    )
    if device == "cuda":
        lines.append("NCCL_DEBUG=INFO shows what NCCL chose. NCCL_IB_DISABLE=1 or NCCL_P2P_DISABLE=1 rules a link out.")
    return "\n".join(lines)


def _interfaces() -> dict[str, list[str]]:
    addresses = psutil.net_if_addrs().items()
    by_name = {name: [one.address for one in some if one.family != psutil.AF_LINK] for name, some in addresses}
    return {name: some for name, some in by_name.items() if some}
