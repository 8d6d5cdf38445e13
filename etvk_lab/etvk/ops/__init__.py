"""ET-VK's ops: reads its shader templates, and writes a custom op as one of its own."""
