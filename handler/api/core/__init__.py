"""What every protocol shares: conversations, tasks, typed events and errors. It knows no protocol."""
