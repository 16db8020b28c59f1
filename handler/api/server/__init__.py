"""What carries a request of any protocol from arrival to last byte: keys, the queue, threads, routing."""
