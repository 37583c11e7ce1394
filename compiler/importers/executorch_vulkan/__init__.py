"""Everything that is particular to files for ExecuTorch's own Vulkan backend."""
