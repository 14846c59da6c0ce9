"""The optimizers, and the DeepSpeed engines that shard and step them."""
