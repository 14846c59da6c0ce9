"""Reads a written export back, and compares it with its source."""

import torch

from pretrain.checkpoint.blocks import row_blocks
from pretrain.common.errors import UserError
from pretrain.hf.export.folding import foldable_tables, looked_up_rows
from pretrain.hf.export.sources import Source
from pretrain.hf.folder.reader import ModelFolder, stored_parts
from pretrain.model.decoder import tensor_shapes


@torch.no_grad()
def check_export(written: ModelFolder, source: Source, dtype: torch.dtype) -> None:
    """Each folded table must give, for every token, what the unfolded layer looks up."""
    if written.arch != source.arch:
        raise RuntimeError(f"The export describes {written.arch}, not {source.arch}")
    folded = foldable_tables(source) if written.folded else {}
    for name, shape in tensor_shapes(written.arch, written.folded).items():
        for rows in row_blocks(shape):
            values = looked_up_rows(source, folded[name], rows) if name in folded else source.rows(name, rows)
            wanted = stored_parts(name, values, written.arch, dtype, written.table_bits)
            found = [written.rows(part, rows) for part in wanted]
            if not all(part.isfinite().all() for part in found):
                raise UserError(f"{name} in {source.path} is not finite. Export an earlier checkpoint.")
            if not all(map(torch.equal, found, wanted.values())):
                raise UserError(
                    f"{name} did not read back with the expected values, so no export was saved. Check the disk."
                )
