"""What the kernels are held to: a float64 reference, synthetic batches, and the check that compares them."""
