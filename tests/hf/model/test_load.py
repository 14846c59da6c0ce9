import torch

from pretrain.hf.load import load_model


def test_on_a_gpu_the_commands_keep_cudnn_from_planning_for_every_length(either, monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "cuda", lambda model, _: model)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        model, allowed = load_model(str(either)).model, []
    model.base_model.layers[0].register_forward_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    model(input_ids=torch.tensor([[1, 2, 3]]), use_cache=False)
    assert allowed == [False]
    assert torch.backends.cuda.cudnn_sdp_enabled()
