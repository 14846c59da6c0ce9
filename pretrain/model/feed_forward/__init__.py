"""The parts that act on each token alone."""
