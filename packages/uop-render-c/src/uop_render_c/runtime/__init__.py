"""C as something that runs: `compiler` builds it, `cache` keeps it, and `program` calls it."""
