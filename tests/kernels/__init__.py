"""The series' kernels, run in the simulator."""
