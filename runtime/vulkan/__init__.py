"""A thin layer over the Vulkan API that owns lifetimes and turns results into exceptions."""
