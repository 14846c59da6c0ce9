"""The backbone's optimizers, sharded over the data-parallel ranks."""
