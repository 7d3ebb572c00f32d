"""The simplifier."""

from __future__ import annotations


def simplifier(roots, context):
    return list(roots)
