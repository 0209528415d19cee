"""All that replaces a name in MLX. Importing it replaces none."""
