"""Vulkan itself: devices, memory, pipelines, commands and the shader compiler. Knows no ops."""
