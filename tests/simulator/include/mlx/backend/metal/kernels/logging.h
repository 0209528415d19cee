// Stands in for MLX's header, which overloads members on their address space.
