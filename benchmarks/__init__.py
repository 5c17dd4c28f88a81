"""Speed beside the peers: `python -m benchmarks [family]`. docs/performance.md gives the method."""

FAMILIES = (
    *("hashing", "indexing", "eviction", "merging", "queueing", "selection", "sampling", "serving"),
    *("overheads", "jax", "distributed"),
)
