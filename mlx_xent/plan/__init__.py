"""Records the small ops that follow a read, and plans the passes once their use is known."""
