"""Swapping a stage: the settings that choose it, and the checks on what it returns."""
