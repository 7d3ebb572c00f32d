"""C as something that runs: `build` compiles it, `cache` keeps it, and `program` calls it."""
