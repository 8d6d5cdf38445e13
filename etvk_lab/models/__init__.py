"""Ready-made graphs: decoders, and the Workbench's presets."""
