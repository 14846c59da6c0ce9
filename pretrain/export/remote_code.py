"""The model's code as transformers loads it from an export: one flat directory."""

import re
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
INFERENCE_FILES = ("configuration_memory_attention", "modeling_memory_attention", "host_tables", "recall")
AUTO_MAP = {
    "AutoConfig": "configuration_memory_attention.MemoryAttentionConfig",
    "AutoModelForCausalLM": "modeling_memory_attention.MemoryAttentionForCausalLM",
}


def write_code(folder: Path) -> None:
    files = [*(PACKAGE / "model").glob("[!_]*.py"), *(PACKAGE / "inference" / f"{name}.py" for name in INFERENCE_FILES)]
    for file in files:
        source = re.sub(r"^from pretrain\.(model|inference)\.", "from .", file.read_text(encoding="utf-8"), flags=re.M)
        (folder / file.name).write_text(source, encoding="utf-8")
