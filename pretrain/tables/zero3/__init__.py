"""All that uses DeepSpeed's ZeRO-3."""
