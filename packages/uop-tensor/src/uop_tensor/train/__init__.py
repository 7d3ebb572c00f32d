"""`uop train`: its models, its training run, its plot and its command line."""
