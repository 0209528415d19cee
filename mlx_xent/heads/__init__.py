"""Every kind of head in one form, with its matmuls for a chunk of rows."""
