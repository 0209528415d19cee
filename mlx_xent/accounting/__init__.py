"""Keeps account of what each head has cost under `enable()`, and writes the report."""
