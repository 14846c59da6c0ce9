"""Opens a model for the command line, turning what can be wrong with it into one message."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.attention import sdpa_kernel

from pretrain.common.errors import UserError
from pretrain.common.provenance import Origin
from pretrain.data import hub
from pretrain.hf.folder.foreign import AUTHORS_TYPE
from pretrain.hf.folder.origin import verified_origin
from pretrain.hf.folder.reader import DTYPES, ModelFolder, model_settings, tensor_files
from pretrain.hf.model.keys import MODEL_TYPE


class Loaded(NamedTuple):
    model: Any
    tokenizer: Any
    folder: Path
    # Empty unless it is an export that is still as it was written.
    origin: Origin

    @property
    def context(self) -> int | None:
        return getattr(self.model.config, "max_position_embeddings", None)

    def require_positions(self, tokens: int) -> None:
        """RoPE also works beyond the training context. Learned positions, such as GPT-2's, do not."""
        config = self.model.config
        rotary = config.model_type == MODEL_TYPE or getattr(config, "rope_parameters", None)
        if not rotary and self.context and tokens > self.context:
            raise UserError(f"This model has only {self.context:,} positions, but {tokens:,} are needed.")


def load_model(
    name: str, *, tables: str | None = None, recall: bool | None = None, dtype: str | None = None, gpu: int = 0
) -> Loaded:
    folder = hub.model_folder(name)
    options, origin = _checked_options(folder, tables, recall), verified_origin(folder)

    import transformers

    transformers.logging.disable_progress_bar()
    on_gpu = torch.cuda.is_available()
    options |= {"dtype": DTYPES[dtype] if dtype else "auto" if on_gpu else torch.float32, "trust_remote_code": False}
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"{name} cannot be loaded: {str(error).splitlines()[0]}") from None
    if report["missing_keys"]:
        raise UserError(f"{name} lacks the tensor {min(report['missing_keys'])}. Copy or export the model again.")
    if on_gpu:
        _avoid_cudnn(model.base_model)
    return Loaded(model.cuda(gpu) if on_gpu else model, tokenizer, folder, origin)


def _avoid_cudnn(decoder: Any) -> None:
    """The commands meet a new length with nearly every call, whatever the model's class."""
    from pretrain.hf.model.decoder_layer import CUDA_ATTENTION

    decoder.forward = sdpa_kernel(CUDA_ATTENTION)(decoder.forward)


def _checked_options(folder: Path, tables: str | None, recall: bool | None) -> dict[str, Any]:
    kind = model_settings(folder)["model_type"]
    if kind == AUTHORS_TYPE:
        raise UserError(
            f"{folder} is in the paper author's format. Convert it first: pretrain export {folder} --out DIR"
        )
    has_tables = kind == MODEL_TYPE and ModelFolder(folder).arch.has_tables
    tensor_files(folder)
    if not any(folder.glob("tokenizer.*")) and not any(folder.glob("vocab.*")):
        raise UserError(f"{folder} has no tokenizer. Copy or export the model again.")
    if not has_tables and (tables not in (None, "device") or recall):
        option = "--cache recall" if recall else f"--tables {tables}"
        raise UserError(f"{option} needs a Memory Attention model, but {folder} has no tables. Remove that option.")
    return {"tables": tables, "recall": recall} if has_tables else {}
