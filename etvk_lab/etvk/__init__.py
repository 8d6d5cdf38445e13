"""Everything that talks to ExecuTorch's own toolchain or runtime."""
