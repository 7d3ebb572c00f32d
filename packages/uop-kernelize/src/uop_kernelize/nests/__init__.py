"""What is computed, with nothing said about how: nests, their indices and their memory."""
