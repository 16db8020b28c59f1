"""Weight formats: how matrices are quantized and stored, for every back end."""
