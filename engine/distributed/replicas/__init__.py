"""Replicas of the engine, as Ray actors behind one front door."""
