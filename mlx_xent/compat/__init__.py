"""Everything that leans on how MLX works inside, or works around a flaw in it.

Some functions here infer MLX's state from a side effect. Each of those says what we need to know,
why MLX does not tell us, how it finds out, and which test fails if a new MLX
behaves differently.
"""
