"""What a model is made of, as its parts describe themselves. It loads without torch."""
