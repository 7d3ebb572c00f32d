"""What `uop run`, `bench`, `explain` and `export` do when they are given an `.onnx` file."""
