"""A loss of stored rows: its options, its formula and its ranks."""
