"""What `python -m mlx_xent` runs."""
