"""Everything that replaces a name in MLX. Importing this package replaces none."""
