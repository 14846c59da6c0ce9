"""`doctor`: checks that a node is ready, by doing on a small scale everything that a long job does."""
