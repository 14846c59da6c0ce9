"""Token shards, their tokenizer, and the batches that training reads from them."""
