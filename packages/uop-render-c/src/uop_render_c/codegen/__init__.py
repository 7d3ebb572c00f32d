"""A plan as C. `source` writes the file, `function` each kernel, and `body` its statements."""
