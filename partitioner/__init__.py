"""The partitioner for ExecuTorch's `to_edge_transform_and_lower`."""

from vkdelegate.backend.partitioning import CpuNode
from vkdelegate.partitioner.vulkan_partitioner import VulkanPartitioner

__all__ = ["CpuNode", "VulkanPartitioner"]
