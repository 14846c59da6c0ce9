"""The tables in training: routing their rows, exchanging them between ranks, and updating them."""
