"""Plain values that every other package speaks of: prompts, parameters, outputs, settings and errors."""
