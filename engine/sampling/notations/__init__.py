"""Translates JSON schemas, regular expressions and GBNF into what llguidance enforces.

This runs in a process of its own (see `trial`), which has no time to load the engine. So the modules import
each other by relative names, and nothing else of radixserve.
"""
