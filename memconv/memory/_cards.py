"""The GPUs that a program can be planned for."""

import dataclasses
from typing import Literal

Target = Literal["t4", "l4", "a100", "a100-40gb", "rtx4090", "rtx5090", "h100", "h200", "b200"]


@dataclasses.dataclass(frozen=True)
class Card:
    """What XLA's compiler has to know about a GPU."""

    device_kind: str
    compute_capability: tuple[int, int]
    cores: int
    lanes_per_core: int
    threads_per_core: int
    clock_ghz: float
    shared_memory_kib: int
    l2_cache_mib: int
    memory_gib: int
    bandwidth_gb: int

    def target_config(self) -> str:
        """The card as the text of XLA's `GpuTargetConfigProto`."""
        major, minor = self.compute_capability
        features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
        reserved_kib = 1 if major >= 8 else 0
        return f"""
            platform_name: "CUDA" device_description_str: "{self.device_kind}"
            runtime_version {{ major: 13 }} dnn_version_info {{ major: 9 minor: 19 }}
            gpu_device_info {{
                cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
                core_count: {self.cores} fpus_per_core: {self.lanes_per_core} clock_rate_ghz: {self.clock_ghz}
                device_memory_size: {self.memory_gib << 30} l2_cache_size: {self.l2_cache_mib << 20}
                memory_bandwidth: {self.bandwidth_gb * 10**9}
                shared_memory_per_core: {self.shared_memory_kib << 10} shared_memory_per_block: {48 << 10}
                shared_memory_per_block_optin: {(self.shared_memory_kib - reserved_kib) << 10}
                threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {self.threads_per_core}
                registers_per_block_limit: 65536 registers_per_core_limit: 65536
                block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
            }}"""


TARGETS = {
    "t4": Card("Tesla T4", (7, 5), 40, 64, 1024, 1.59, 64, 4, 15, 320),
    "l4": Card("NVIDIA L4", (8, 9), 58, 128, 1536, 2.04, 100, 48, 22, 300),
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 64, 2048, 1.41, 164, 40, 79, 2039),
    "a100-40gb": Card("NVIDIA A100-SXM4-40GB", (8, 0), 108, 64, 2048, 1.41, 164, 40, 39, 1555),
    "rtx4090": Card("NVIDIA GeForce RTX 4090", (8, 9), 128, 128, 1536, 2.52, 100, 72, 23, 1008),
    "rtx5090": Card("NVIDIA GeForce RTX 5090", (12, 0), 170, 128, 1536, 2.41, 100, 96, 31, 1792),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 128, 2048, 1.98, 228, 50, 79, 3352),
    "h200": Card("NVIDIA H200", (9, 0), 132, 128, 2048, 1.98, 228, 50, 139, 4800),
    "b200": Card("NVIDIA B200", (10, 0), 148, 128, 2048, 1.97, 228, 126, 178, 7700),
}


def card_of(target: str) -> Card:
    if not isinstance(target, str) or target.lower() not in TARGETS:
        raise ValueError(f"target must be one of {', '.join(TARGETS)}, or None for this machine; got target={target!r}")
    return TARGETS[target.lower()]
