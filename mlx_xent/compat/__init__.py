"""All that leans on how MLX works inside, or works round it."""
