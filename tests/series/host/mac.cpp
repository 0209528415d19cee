// Everything that the series adds to the Metal back end's host code.

#include "getters.cpp"
#include "mlx/backend/metal/cross_entropy.cpp"
