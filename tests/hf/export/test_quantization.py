import pytest
import torch
from safetensors.torch import load_file

from pretrain.model.memory.quantization import dequantize, quantize
from tests.support.models import generated, load, random_export, relative_error


def test_the_stored_form_is_pinned():
    codes, scales = quantize(torch.tensor([[-7.5, 0.5, 7.5, -2.5, 0, 0, 0, 0]]), 4, 4, torch.float32)
    assert codes[0, :2].tolist() == [0xF0, 0x58]
    assert scales.tolist() == [[1, 0]]
    assert dequantize(codes, scales, 4).tolist() == [[-7.5, 0.5, 7.5, -2.5, 0, 0, 0, 0]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bits", [8, 4])
def test_the_error_is_that_of_rounding_at_each_heads_own_scale(bits, dtype):
    heads = torch.randn(50, 4, 64, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 3, 4)[:, None]
    codes, scales = quantize(heads.flatten(1), 64, bits, dtype)
    error = dequantize(codes, scales.float(), bits).view_as(heads) - heads
    step = 2 * heads.abs().amax(-1) / (2**bits - 1)
    # Uniform rounding leaves step / √12.
    assert ((error / step[..., None]).square().mean((0, 2)).sqrt() < 0.3).all()


@pytest.mark.parametrize(("bits", "bound"), [(8, 0.01), (4, 0.2)])
def test_every_place_and_cache_computes_with_the_stored_rows(tmp_path, prepared, bits, bound):
    folder = random_export(tmp_path / "quantized", prepared, table_bits=bits, shard_bytes=60_000)[0]
    plain = load(random_export(tmp_path / "plain", prepared)[0])
    stored = {name: values for file in folder.glob("*.safetensors") for name, values in load_file(file).items()}
    for number, layer in enumerate(plain.model.layers):
        codes, scales = (stored[f"model.layers.{number}.attn.m_proj.{part}"] for part in ("codes", "scales"))
        assert codes.nbytes == 401 * 16 * bits // 8
        assert relative_error(dequantize(codes, scales, bits), layer.attn.m_proj.weight) < bound
        layer.attn.m_proj.weight.data = dequantize(codes, scales, bits)
    wanted = generated(plain)[1]
    for tables in ("device", "host", "mapped"):
        assert torch.equal(generated(load(folder, tables=tables))[1], wanted)
        assert relative_error(generated(load(folder, tables=tables, recall=True))[1], wanted) < 1e-5
        load(folder, tables=tables).save_pretrained(tmp_path / tables)
        assert torch.equal(generated(load(tmp_path / tables))[1], wanted)
    narrow = [generated(load(folder, tables=tables, dtype=torch.bfloat16))[1] for tables in ("device", "host")]
    assert torch.equal(*narrow)


def test_the_command_and_what_it_refuses(cli, trained, prepared, tmp_path):
    cli("export", trained, "--out", tmp_path / "small", "--table-bits", 4).ok()
    assert cli("generate", tmp_path / "small", "--prompt", "The", "--tables", "mapped").ok().out
    cli("export", tmp_path / "small", "--out", tmp_path / "out").refused("has quantised tables")
    cli("export", trained, "--out", tmp_path / "out", "--table-bits", 4, "--unfolded").refused("folded tables")
    standard = random_export(tmp_path, prepared, "model.attention=standard")[0]
    cli("export", standard, "--out", tmp_path / "out", "--table-bits", 8).refused("has none")
