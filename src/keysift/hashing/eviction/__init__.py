"""An indexer that evicts: the usage of its rows, and the exact choice of victims."""
