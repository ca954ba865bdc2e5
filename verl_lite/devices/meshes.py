"""The one owner of a rank's device meshes and process groups, apart from the world's."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

EXPERT, EXPERT_SHARD = "expert", "expert_shard"


class Meshes:
    """A rank's device meshes and process groups, each built when a role first asks for it.

    Building one is a collective, so all ranks must ask in the same order.

    On 8 ranks, `fsdp("cuda", 4)` shards over ranks 0-3 and again over 4-7. `neighbours(2)` is ranks 0-1 for rank 0.
    """

    def __init__(self) -> None:
        self._meshes: dict[tuple[str, int], DeviceMesh] = {}
        self._of_experts: dict[tuple[str, int, int], DeviceMesh] = {}
        self._groups: dict[tuple[int, str | None], dist.ProcessGroup] = {}

    def fsdp(self, device_type: str, fsdp_size: int) -> DeviceMesh:
        """The mesh's last dimension shards the weights. With `fsdp_size` below the world's, the first replicates."""
        key = (device_type, fsdp_size)
        if key not in self._meshes:
            world = dist.get_world_size()
            if 0 < fsdp_size < world:
                shape = (world // fsdp_size, fsdp_size)
                self._meshes[key] = init_device_mesh(device_type, shape, mesh_dim_names=("replica", "shard"))
            else:
                self._meshes[key] = init_device_mesh(device_type, (world,))
        return self._meshes[key]

    def experts(self, device_type: str, shards: int, size: int) -> DeviceMesh:
        """Neighbours hold different experts, and the ranks that hold the same ones shard them.

        With 4 shards and a size of 2, ranks 0 and 2 shard the first half of the experts, and tokens travel within 0-1.
        """
        key = (device_type, shards, size)
        if key not in self._of_experts:
            ranks = torch.arange(dist.get_world_size()).view(-1, shards // size, size).transpose(1, 2)
            names: tuple[str, ...] = ("replica", EXPERT, EXPERT_SHARD)
            if len(ranks) == 1:
                ranks = ranks[0]
                names = names[1:]
            self._of_experts[key] = DeviceMesh(device_type, ranks.contiguous(), mesh_dim_names=names)
        return self._of_experts[key]

    def around_experts(self, mesh: DeviceMesh) -> DeviceMesh | None:
        """The mesh of `experts` of which this is FSDP's part. None for the mesh of any other weight."""
        if EXPERT_SHARD not in (mesh.mesh_dim_names or ()):
            return None
        return next(whole for whole in self._of_experts.values() if part_for_fsdp(whole) == mesh)

    def neighbours(self, size: int, backend: str | None = None) -> dist.ProcessGroup:
        """This rank's group of `size` adjacent ranks, as Ulysses and a tensor-parallel engine use."""
        key = (size, backend)
        if key not in self._groups:
            my_group, _ = dist.new_subgroups(size, backend=backend)
            self._groups[key] = my_group
        return self._groups[key]


def part_for_fsdp(of_experts: DeviceMesh) -> DeviceMesh:
    return of_experts[tuple(name for name in of_experts.mesh_dim_names or () if name != EXPERT)]


meshes = Meshes()
