"""The tables in training: which rows a batch reads, how they travel between ranks, and how they are updated."""
