"""Our scheduler: the candidates for a nest, and their costs. Nothing here writes a statement."""
