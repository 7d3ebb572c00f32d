"""The `uop` verbs of the course tools."""
