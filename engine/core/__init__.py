"""One engine: it admits requests, runs the step loop, turns tokens into outputs and recovers from faults."""
