"""The loop, the engines and the metrics."""
