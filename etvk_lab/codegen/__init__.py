"""How tensors lie in memory, and how a GLSL body becomes a dispatch. Knows no ops and no Vulkan."""
