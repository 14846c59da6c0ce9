"""The model's code as transformers loads it from an export: one flat directory."""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path

from pretrain.config.plugin_files import EXPORTED_PREFIX, Plugin

PACKAGE = Path(__file__).parents[2]
MODULE_IMPORT = re.compile(r"from pretrain\.(?:hf\.)?model\.([\w.]+) import")
HEADS = ("ForCausalLM", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
MODEL_CLASSES = {"AutoModel": "MemoryAttentionModel"} | {f"AutoModel{head}": f"MemoryAttention{head}" for head in HEADS}
AUTO_MAP = {"AutoConfig": "configuration_memory_attention.MemoryAttentionConfig"} | {
    auto_class: f"modeling_memory_attention.{name}" for auto_class, name in MODEL_CLASSES.items()
}


def write_code(folder: Path, plugins: Sequence[Plugin] = ()) -> None:
    """`plugins` are those that the model needs."""
    for root in (PACKAGE / "model", PACKAGE / "hf" / "model"):
        for file in root.rglob("[!_]*.py"):
            source = MODULE_IMPORT.sub(lambda match: f"from .{_flat_name(match[1])} import", file.read_text("utf-8"))
            module = ".".join(file.relative_to(root).with_suffix("").parts)
            (folder / f"{_flat_name(module)}.py").write_text(source, encoding="utf-8")
    write_plugins(folder, plugins)
    # transformers takes along the files that it finds by relative imports.
    with (folder / f"{_flat_name('spec.plugins')}.py").open("a", encoding="utf-8") as parts:
        for plugin in plugins:
            parts.write(f"\n\nfrom .{EXPORTED_PREFIX}{plugin.name} import register\n\nregister(LOADED)\n")


def write_plugins(folder: Path, plugins: Sequence[Plugin]) -> None:
    for plugin in plugins:
        source = plugin.source.removeprefix(codecs.BOM_UTF8)  # transformers would fail to parse it
        (folder / f"{EXPORTED_PREFIX}{plugin.name}.py").write_bytes(source)


def _flat_name(module: str) -> str:
    """Inside the export's directory, a plain kernels.py would hide the package of that name from Python."""
    return f"{module.replace('.', '_')}_memory_attention"
