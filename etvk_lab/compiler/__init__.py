"""Pure steps from a graph to a list of dispatches and a memory plan. Nothing here allocates."""
