"""Speech: from a recording's file to Whisper's windows, and from its tokens to timed segments."""
