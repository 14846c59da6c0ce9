"""The parts that mix tokens."""
