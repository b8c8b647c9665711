"""Discovery for random walks: the equation of the density, from the characteristic function."""
