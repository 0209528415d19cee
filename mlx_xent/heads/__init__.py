"""Every head in one form, and its two matmuls."""
