"""The layout-independent checkpoint format."""
