"""Speed beside the peers: `python -m benchmarks [family]`. docs/performance.md gives the method."""
