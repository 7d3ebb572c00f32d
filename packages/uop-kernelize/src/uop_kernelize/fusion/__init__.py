"""Which values are stored, and which nests share a kernel."""
