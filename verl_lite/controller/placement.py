"""Reserves the nodes of a worker group and gives each its ranks."""

import ipaddress
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from verl_lite.errors import ClusterError

# CPU workers may outnumber the cores, so a bundle asks for just enough to exist.
TOKEN_CPU = 0.001
RELEASE_WAIT_S = 2


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cpus: int
    ranks: range
    strategy: Any

    @property
    def is_local(self) -> bool:
        return self.id == ray.get_runtime_context().get_node_id()


class Placement:
    """One bundle on each node. Ranks run node by node, the driver's node first."""

    def __init__(
        self, nodes: int, workers_per_node: int, device: str, timeout_s: float, taken: list[Node] | None = None
    ) -> None:
        """The nodes that another group has `taken` are used only where they have room, or where no others are."""
        bundle = {"CPU": TOKEN_CPU}
        if device == "cuda":
            bundle["GPU"] = workers_per_node
        host, _, port = ray.get_runtime_context().gcs_address.rpartition(":")
        self._head = host.strip("[]"), int(port)
        try:
            elsewhere = _away_from(taken, nodes) if taken and device == "cpu" else {}
            self._group = ray.util.placement_group([bundle] * nodes, strategy="STRICT_SPREAD", **elsewhere)
            is_placed = self._group.wait(timeout_s)
        except Exception as error:  # Ray raises plain Exceptions when its head or the driver's own node is gone.
            raise ClusterError(f"Ray cannot reserve any node: {error}") from error
        if not is_placed:
            self.release()
            raise ClusterError(_shortage(nodes, int(bundle.get("GPU", 0)), timeout_s))
        known = {node["NodeID"]: node for node in ray.nodes()}
        driver_node = ray.get_runtime_context().get_node_id()
        placed = sorted(
            ray.util.placement_group_table(self._group)["bundles_to_node_id"].items(),
            key=lambda item: (item[1] != driver_node, _sortable(known[item[1]]["NodeManagerAddress"])),
        )
        self.nodes = [
            Node(
                id=node_id,
                address=known[node_id]["NodeManagerAddress"],
                cpus=int(known[node_id]["Resources"].get("CPU", 1)),
                ranks=range(position * workers_per_node, (position + 1) * workers_per_node),
                strategy=PlacementGroupSchedulingStrategy(self._group, bundle_index),
            )
            for position, (bundle_index, node_id) in enumerate(placed)
        ]

    def head_answers(self) -> bool:
        """Whether the head's port is open. A Ray call to a dead head would block, and end this process in a minute."""
        with suppress(OSError), socket.create_connection(self._head, timeout=1):
            return True
        return False

    def release(self) -> None:
        """Ray would wait a minute for a head that has ended, as it has when a scheduler signals the whole job."""
        if not (ray.is_initialized() and self.head_answers()):
            return
        removal = threading.Thread(target=ray.util.remove_placement_group, args=(self._group,), daemon=True)
        removal.start()
        removal.join(RELEASE_WAIT_S)


def _away_from(taken: list[Node], nodes: int) -> dict[str, Any]:
    """Ray counts GPUs, but CPU workers ask for next to nothing, so it would put two groups of them on one node."""
    ids = [node.id for node in taken]
    if sum(node["Alive"] and node["NodeID"] not in ids for node in ray.nodes()) < nodes:
        return {}
    return {"bundle_label_selector": [{"ray.io/node-id": f"!in({','.join(ids)})"}] * nodes}


def _sortable(address: str) -> bytes:
    try:
        return ipaddress.ip_address(address).packed
    except ValueError:
        return address.encode()


def _shortage(nodes: int, gpus_each: int, waited_s: float) -> str:
    alive = [node for node in ray.nodes() if node["Alive"]]
    free_gpus = ray.available_resources().get("GPU", 0)
    return "\n".join(
        [
            f"The Ray cluster did not have room after {waited_s:g} s (watchdog.cluster_timeout_s).",
            f"  wanted:    {nodes} node(s)" + (f" with {gpus_each} free GPU(s) each" if gpus_each else ""),
            f"  available: {len(alive)} node(s), {free_gpus:g} free GPU(s) in all",
            *(
                f"    {node['NodeManagerAddress']}: {node['Resources'].get('CPU', 0):g} CPUs, "
                f"{node['Resources'].get('GPU', 0):g} GPUs"
                for node in alive
            ),
            "Start the missing nodes and set RAY_ADDRESS, or lower trainer.nnodes or trainer.n_gpus_per_node.",
        ]
    )
