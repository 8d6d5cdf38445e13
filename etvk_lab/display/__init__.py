"""Shows results in a notebook: HTML cards, plots and drawings of graphs."""
