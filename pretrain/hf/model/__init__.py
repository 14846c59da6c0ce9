"""The transformers model. With `pretrain.model`, it is copied into every export."""
