"""Values and nodes: what a model computes, with no word on how."""
