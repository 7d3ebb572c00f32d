"""The driver: it runs the stages in order, and hands back a program that is ready to run."""
