"""What every layer uses: dtypes, the form of an operation and the disk cache."""
