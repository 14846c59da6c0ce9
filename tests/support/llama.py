"""Inputs on which our transformers classes are compared with Llama's."""

import torch

IDS = torch.tensor([[1, 50, 60, 50, 399, 7, 8, 9, 300, 50, 12]])
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4},
    "llama3": {"rope_type": "llama3", "factor": 4.0, "original_max_position_embeddings": 8}
    | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
}


def gradients(model):
    model.train()(IDS, labels=IDS).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters()}
