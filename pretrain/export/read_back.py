"""Reads a written export back, and compares it with its source."""

import torch
from torch import Tensor

from pretrain.errors import UserError
from pretrain.export.folding import ROWS_AT_A_TIME, foldable_tables, looked_up_rows
from pretrain.export.model_folder import ModelFolder, part_name, table_names
from pretrain.export.sources import Source
from pretrain.model.decoder import tensor_shapes
from pretrain.model.quantization import quantize


@torch.no_grad()
def check_export(written: ModelFolder, source: Source, dtype: torch.dtype) -> None:
    """Each folded table must give, for every token, what the unfolded layer looks up."""
    if written.arch != source.arch:
        raise RuntimeError(f"The export describes {written.arch}, not {source.arch}")
    folded, tables = foldable_tables(source) if written.folded else {}, table_names(written.arch)
    for name in tensor_shapes(written.arch, written.folded):
        wanted = looked_up_rows(source, folded[name]) if name in folded else source.tensor(name)
        bits = written.table_bits if name in tables else None
        found = [written.tensor(part_name(name, part)) for part in (("codes", "scales") if bits else ("weight",))]
        for rows, *found_parts in zip(*(whole.split(ROWS_AT_A_TIME) for whole in (wanted, *found)), strict=True):
            wanted_parts: list[Tensor] = (
                [*quantize(rows, written.arch.head_dim, bits, dtype)] if bits else [rows.to(dtype)]
            )
            if not all(part.isfinite().all() for part in found_parts):
                raise UserError(f"{name} in {source.path} is not finite. Export an earlier checkpoint.")
            if not all(map(torch.equal, found_parts, wanted_parts)):
                raise UserError(
                    f"{name} did not read back with the expected values, so no export was saved. Check the disk."
                )
