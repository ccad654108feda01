"""A GPU as gpuexec knows it."""

from msgspec import Struct

# NVML's brands in the order of their numbers, spelt as NVIDIA_REQUIRE_* has them.
BRANDS = (
    *("unknown", "quadro", "tesla", "nvs", "grid", "geforce", "titan", "vapps", "vpc", "vcs", "vws"),
    *("cloudgaming", "quadrortx", "nvidiartx", "nvidia", "geforcertx", "titanrtx"),
)
SWITCH = "switch"


class MigInstance(Struct, frozen=True):
    """Which slice of its parent a MIG instance is."""

    parent_uuid: str
    index: int
    gpu_instance: int
    compute_instance: int


class Gpu(Struct, frozen=True, kw_only=True):
    """A whole GPU, also called a board, or one MIG instance.

    Its identity is its UUID. The index is its board's number on this host."""

    index: int
    uuid: str = ""
    minor: int | None = None
    model: str = ""
    pci: str = ""
    memory: int = 0
    compute_capability: str = "0"
    brand: str = "unknown"
    numa_node: int | None = None
    mig_enabled: bool = False
    mig: MigInstance | None = None
    fabric_ready: bool = True
    fault: str | None = None
    drained: str | None = None
    """Why someone has taken the GPU out of use."""
    persistence_mode: bool | None = None
    nvlink_peers: tuple[str, ...] = ()
    """For each NVLink that is up, the PCI address at its far end, or SWITCH."""

    @property
    def label(self) -> str:
        return f"{self.index}:{self.mig.index}" if self.mig else str(self.index)

    @property
    def board_uuid(self) -> str:
        return self.mig.parent_uuid if self.mig else self.uuid

    def is_called(self, name: str) -> bool:
        return name.lower() in (self.label, self.uuid.lower())

    def has_uuid_like(self, name: str) -> bool:
        """Says whether CUDA takes `name` for this GPU's UUID: whole, cut short, or in MIG's older form."""
        name, mig = name.lower(), self.mig
        older = f"mig-{mig.parent_uuid}/{mig.gpu_instance}/{mig.compute_instance}".lower() if mig else None
        return name == older or (len(name) > len("gpu-") and self.uuid.lower().startswith(name))

    def __str__(self) -> str:
        return f"GPU {self.label} ({self.uuid})" if self.uuid else f"GPU {self.label}"


class Link(Struct, frozen=True):
    """How two GPUs reach each other."""

    first: str
    second: str
    pcie: str
    """The PCIe path between the two, in the words of `nvidia-smi topo`: PIX, PXB, PHB, NODE or SYS."""
    nvlinks: int


class Inventory(Struct):
    """The GPUs that this process may open, each board followed by its MIG instances."""

    cuda_version: str
    gpus: list[Gpu] = []
    in_doubt: set[int] = set()
    """Boards that were unusable when NVML was last asked, some time ago, and may have recovered."""
    stamps: dict[str, list[str]] = {}
    """What the kernel showed of each board when the inventory was taken, by PCI address."""
