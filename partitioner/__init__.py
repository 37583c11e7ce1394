"""The partitioner for ExecuTorch's `to_edge_transform_and_lower`."""

from vkdelegate.backend.partitioning import CpuNode, VulkanPartitioner

__all__ = ["CpuNode", "VulkanPartitioner"]
