"""A plan as C. `draft` writes the file, `function` each kernel, and `body` its statements."""
