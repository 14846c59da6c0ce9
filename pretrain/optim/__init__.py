"""The backbone's optimizers."""
