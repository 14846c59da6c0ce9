"""Every setting of a run. The defaults are the paper presets' assumptions, and the docstrings go into the manual."""

import itertools
import math
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from pretrain.common.files import user_path
from pretrain.config.fields import BelowOne, Count, CountOrZero, NotNegative, Positive, Section, Text, listed
from pretrain.config.model_section import ModelConfig
from pretrain.config.pace import Pace
from pretrain.model.mixes import MIXES
from pretrain.model.spec.plugins import FEED_FORWARD, MIXER, OPTIMIZER, SCHEDULE, TABLE_INDEX, VALUE_RULE
from pretrain.model.spec.table_index import BUILT_IN_INDEX

RUN_FORMAT_VERSION = 1
# With a larger Adam epsilon, idle rows often have to be replayed update by update, which saves no time.
TOUCHED_UPDATE_MAX_EPS = 1e-12


class Choice(NamedTuple):
    key: str
    built_in: Collection[str]


# For each kind of part that a plugin can add, the key that chooses one.
CHOICES = {
    VALUE_RULE: Choice("model.memory_mix", MIXES),
    TABLE_INDEX: Choice("model.ngram_index", (BUILT_IN_INDEX,)),
    MIXER: Choice("model.mixer", ()),
    FEED_FORWARD: Choice("model.feed_forward", ()),
    OPTIMIZER: Choice("optimizer.name", ("adamw", "muon")),
    SCHEDULE: Choice("optimizer.schedule", ("cosine", "wsd")),
}


class BlendEntry(Section):
    path: Text
    weight: Positive


Blend = Annotated[list[BlendEntry], Field(min_length=1)]


def _ordered(batches: list[int]) -> list[int]:
    if len(batches) != 2 or batches[0] > batches[1]:
        raise ValueError(f"each range is [first, last], such as [300, 499], and not {batches}")
    return batches


BatchRange = Annotated[list[Count], AfterValidator(_ordered)]


class Phase(Section):
    after_tokens: CountOrZero
    """It begins with the first step after so many. What it leaves out stays as in the phase before."""
    blend: Blend | None = None
    seq_len: Count | None = None
    global_batch_size: Count | None = None
    micro_batch_size: Count | None = None


class DataConfig(Section):
    path: Text | None = None
    """A prepared directory, or Megatron files from another tool."""
    blend: Blend | None = None
    """Several of those, as `[{"path": "a", "weight": 3}, ...]`."""
    seq_len: Count = 2048
    mask_documents: bool = False
    """A token sees only its own document."""
    phases: Annotated[list[Phase], Field(max_length=100)] = []
    """Later parts of the run, with another blend, length or batch. The first of these is phase 2."""
    skip_batches: Annotated[list[BatchRange], Field(max_length=10_000)] = []
    """Such as `[[300, 499]]`. These batches, counted from 1, are passed over, and the later ones move up."""
    source: Annotated[list[Text], BeforeValidator(listed)] = []
    """This key and those below are the options of `pretrain prepare --config`."""
    subset: Text | None = None
    revision: Text | None = None
    text_field: Text = "text"
    split_text: Literal["file", "paragraph", "line"] = "file"
    all_files: bool = False
    chat_template: Text | None = None
    tokenizer: Text | None = None
    train_tokenizer: Count | None = None
    validation_fraction: BelowOne = 0.01

    @model_validator(mode="after")
    def _alternatives_exclude_each_other(self) -> Self:
        if (self.path is None) == (self.blend is None):
            raise ValueError("set exactly one of path and blend")
        if self.tokenizer and self.train_tokenizer:
            raise ValueError("set tokenizer or train_tokenizer, not both")
        return self

    @model_validator(mode="after")
    def _phases_are_in_order(self) -> Self:
        if any(first.after_tokens >= second.after_tokens for first, second in itertools.pairwise(self.phases)):
            raise ValueError("each of the phases needs a higher after_tokens than the one before it")
        return self

    @property
    def shares(self) -> list[BlendEntry]:
        return self.blend or [BlendEntry(path=self.path or "", weight=1.0)]


class TrainConfig(Section):
    tokens: Count | None = None
    """The budget, rounded up to whole steps."""
    steps: Count | None = None
    """The budget, in place of `tokens`."""
    stop_at_step: Count | None = None
    """Saves and exits here, without changing the schedule."""
    init_from: Text | None = None
    """A pretrained model to take the weights from."""
    graft: bool = False
    """Adds tables to that model."""
    freeze_backbone: bool = False
    """Trains only the tables, with their norms, gates and projections."""
    branch_from: Text | None = None
    """A run or checkpoint to go on from."""
    global_batch_size: Count = 256
    """Sequences in a step. Masked ones pad it if the ranks do not divide it."""
    micro_batch_size: Count = 4
    """The most sequences in a forward pass."""
    precision: Literal["bf16", "fp32", "fp8"] = "bf16"
    """`fp8` is bf16 with the blocks' products in FP8. Master weights, moments and summed gradients are fp32."""
    compile: bool = True
    """Uses `torch.compile`."""
    activation_checkpointing: bool | Literal["selective"] = False
    """True recomputes each layer in the backward pass, and `selective` only its norms and activation."""
    attention_kernel: Literal["auto", "flash", "sdpa"] = "auto"
    """`flash` needs the flash-attn package."""
    loss_chunk_tokens: Count = 2048
    """How many tokens' logits are held at once."""
    deterministic: bool = False
    """For CUDA. A CPU always is."""
    max_skipped_steps: Count = 10
    """The run stops after this many non-finite gradients in a row."""
    on_spike: Literal["continue", "stop", "rewind"] = "continue"
    """What a spike that lasts leads to, as do `max_skipped_steps` skipped steps."""
    spike_steps: Annotated[Count, Field(ge=2)] = 10
    """A spike lasts if the loss is still up after this many steps."""
    rewind_batches: Count = 100
    """A rewind passes over this many on each side of the spike. Each further try in one place doubles that."""
    max_rewinds: Annotated[Count, Field(le=10)] = 3
    """In one place. The run then stops."""
    full_disk_minutes: NotNegative | None = None
    """How long the job waits for space on a full disk. By default 120 under Slurm, and 0 elsewhere."""
    stall_minutes: Positive = 30.0
    """The job ends if no step finishes for this long. Start-up gets at least 30."""
    check_memory: bool = True
    """Refuses a run that would not fit by the estimate."""

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if (self.tokens is None) == (self.steps is None):
            raise ValueError("set exactly one of tokens and steps")
        return self

    @property
    def bytes_per_value(self) -> int:
        return 2 if self.dtype == "bf16" else 4

    @property
    def dtype(self) -> str:
        """Of the weights and activations."""
        return "fp32" if self.precision == "fp32" else "bf16"

    @property
    def recomputes_blocks(self) -> bool:
        return self.activation_checkpointing is True

    @property
    def recomputes_selectively(self) -> bool:
        return self.activation_checkpointing == "selective"


class OptimizerConfig(Section):
    name: Text = "adamw"
    """For the blocks' matrices: `adamw`, `muon` or a plugin's. Other weights always take AdamW."""
    lr: Positive = 3e-4
    """AdamW's peak rate."""
    muon_lr: Positive = 0.02
    """Muon's peak rate."""
    schedule: Text = "cosine"
    """After a linear warm-up, `cosine`, or `wsd` (warm-up, stable, linear decay). Or a plugin's."""
    warmup_steps: CountOrZero = 1024
    rewarm_steps: CountOrZero = 0
    """A branch's rate rises from zero to its schedule over this many steps."""
    decay_fraction: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The last share of the run, over which `wsd` falls."""
    final_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The last rate, as a share of the peak."""
    beta1: BelowOne = 0.9
    beta2: BelowOne = 0.95
    eps: Positive = 1e-15
    weight_decay: NotNegative = 0.1
    """Of matrices and tables. Vectors have none."""
    clip: NotNegative = 1.0
    """The largest global gradient norm. 0 turns clipping off."""
    skip_spikes: bool = False
    """Skips the update of a step whose loss or gradient norm is an outlier."""
    z_loss: NotNegative = 0.0
    """Adds this multiple of `(log Σ exp logits)²`. Reported losses leave it out."""
    balance_loss: NotNegative = 0.001
    """The weight of each layer's balance loss, under `model.balance: loss`."""
    balance_rate: NotNegative = 0.001
    """How far a step moves each expert's bias, under `model.balance: bias`."""
    router_z_loss: NotNegative = 0.0
    """As `z_loss`, on each router's logits."""
    matrix_lr_scale: NotNegative = 1.0
    """Multiplies `lr` for the blocks' matrices, unless they take Muon."""
    embedding_lr_scale: NotNegative = 1.0
    """Multiplies `lr` for the input embedding, and so its weight decay."""
    table_lr_scale: NotNegative = 1.0
    """The same for the tables."""
    table_weight_decay: NotNegative | None = None
    """By default `weight_decay`."""
    table_betas: Annotated[list[BelowOne], Field(min_length=2, max_length=2)] | None = None
    """By default `[beta1, beta2]`."""
    table_optimizer: Literal["adamw", "rowwise"] = "adamw"
    """`rowwise` keeps one second moment for each row and no momentum, and keeps the tables on the host."""

    @property
    def betas_of_tables(self) -> tuple[float, float]:
        beta1, beta2 = self.table_betas or (self.beta1, self.beta2)
        return beta1, beta2


class ParallelConfig(Section):
    tensor: Count = 1
    """TP. It must divide the ranks, the heads and the MLP's size, and divide or be a multiple of the KV heads."""
    sequence: bool = False
    """Tensor ranks also split the tokens between the products. `tensor` must divide `data.seq_len`."""
    context: Count = 1
    """The ranks that share each sequence. It must divide `data.seq_len`, and each tensor rank's heads."""
    expert: Count = 1
    """The data-parallel ranks that share each layer's experts. Times `tensor`, it must divide their number."""
    sharding: Literal["optimizer", "hybrid", "full"] = "optimizer"
    """Of the backbone: only its optimizer state, or its weights and gradients too, within a node or over all."""
    offload_tables: bool = True
    """Keeps the tables' optimizer state on the host."""
    table_exchange: Literal["rows", "whole"] = "rows"
    """Ranks exchange the rows that they read, or whole tables."""
    table_update: Literal["auto", "dense", "touched"] = "auto"
    """Steps every row, or only those with a gradient. Both give AdamW's result."""
    table_weights: Literal["auto", "device", "host"] = "auto"
    """`host` never puts a table on the GPU. `auto` does that for hashed tables under the touched update."""

    @property
    def fewest_ranks(self) -> int:
        return self.tensor * math.lcm(self.context, self.expert)


class CheckpointConfig(Section):
    every_steps: CountOrZero | None = 1000
    """How often to save, or 0. A run also saves at its end and on a stop signal."""
    every_minutes: NotNegative | None = 30.0
    """0 turns it off."""
    keep: CountOrZero = 2
    """How many recent checkpoints stay. 0 turns saving off."""
    milestone_every_steps: CountOrZero | None = None
    """Checkpoints at this interval are never deleted."""
    milestones: list[Count] = []
    """Further such steps."""

    def is_milestone(self, step: int) -> bool:
        return step in self.milestones or bool(self.milestone_every_steps and step % self.milestone_every_steps == 0)


class ValidationConfig(Section):
    every_steps: CountOrZero | None = 500
    """How often to validate, or 0 for never. The last step validates too."""
    tokens: Count = 4_194_304
    """At most this many, and the same ones in every run."""
    test_split: bool = False
    """Keeps half of the held-out documents for a test loss. A sweep with a grid turns it on."""
    tasks: Annotated[list[Text], BeforeValidator(listed)] = []
    """lm-eval's likelihood tasks, to score on the training ranks when they validate."""
    task_data: Text | None = None
    """As `pretrain eval --data`. By default the tasks' data is downloaded."""
    task_limit: Count | None = None
    """The most examples of each task."""
    tasks_every_steps: Count | None = None
    """A multiple of `every_steps`, to score the tasks less often."""

    @model_validator(mode="after")
    def _tasks_fall_on_validations(self) -> Self:
        if self.every_steps and (self.tasks_every_steps or 0) % self.every_steps:
            raise ValueError(f"tasks_every_steps must be a multiple of every_steps, {self.every_steps}")
        return self

    @property
    def scores_tasks(self) -> bool:
        return bool(self.tasks and self.every_steps)


class WandbConfig(Section):
    mode: Literal["offline", "online", "disabled"] = "offline"
    project: Text = "memory-attention"
    entity: Text | None = None
    name: Text | None = None
    """By default the run directory's."""


class MonitorConfig(Section):
    peak_tflops: Positive | None = None
    """One device's peak, for MFU. By default it follows from the GPU's name."""
    profile_steps: list[Count] = []
    """For these, rank 0 writes a profiler trace to `profiles/`."""


class RunConfig(Section):
    format_version: Literal[1] = 1
    run_dir: Text
    """`runs/` and the config's name, unless it is set. For a run's own config, where that lies."""
    seed: CountOrZero = 42
    """Of the initial weights and the data order."""
    plugins: Annotated[list[Text], Field(max_length=100), BeforeValidator(listed)] = []
    """Python files or modules that add parts of your own."""
    model: ModelConfig
    data: DataConfig
    train: TrainConfig
    optimizer: OptimizerConfig = OptimizerConfig()
    parallel: ParallelConfig = ParallelConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    validation: ValidationConfig = ValidationConfig()
    wandb: WandbConfig = WandbConfig()
    monitor: MonitorConfig = MonitorConfig()

    @model_validator(mode="after")
    def _parts_are_known(self) -> Self:
        if not self.plugins and (unknown := self.plugin_parts):
            kind, name = next(iter(unknown.items()))
            key, built_in = CHOICES[kind]
            known = f"one of {', '.join(built_in)}" if built_in else "built in"
            raise ValueError(f"{key} {name!r} is not {known}, and the config has no plugins")
        return self

    @model_validator(mode="after")
    def _graft_can_work(self) -> Self:
        for key in ("graft", "freeze_backbone"):
            if getattr(self.train, key) and not self.model.architecture.has_tables:
                raise ValueError(f"train.{key} needs a model with tables")
        if self.train.graft and not (self.train.init_from or self.train.branch_from):
            raise ValueError("train.graft needs train.init_from, the model to add the tables to")
        return self

    @model_validator(mode="after")
    def _experts_can_work(self) -> Self:
        has_experts = bool(self.model.architecture.expert_layers)
        if self.parallel.expert > 1 and not has_experts:
            raise ValueError("parallel.expert needs a model with experts")
        if self.train.precision == "fp8" and has_experts:
            raise ValueError("train.precision 'fp8' has no grouped products for experts. Set it to bf16")
        return self

    @property
    def plugin_parts(self) -> dict[str, str]:
        """By kind, the names of the parts that are not built in."""
        chosen = {OPTIMIZER: self.optimizer.name, SCHEDULE: self.optimizer.schedule}
        from_plugins = {kind: name for kind, name in chosen.items() if name not in CHOICES[kind].built_in}
        return self.model.architecture.plugin_parts | from_plugins

    @model_validator(mode="after")
    def _table_update_can_work(self) -> Self:
        if not self.model.architecture.has_tables:
            return self
        reason = self._why_no_touched_update()
        if self.has_rowwise_tables:
            reason = reason or next(
                (
                    f"does not work with parallel.{key} {value!r}"
                    for key, value in (("table_update", "dense"), ("table_weights", "device"))
                    if getattr(self.parallel, key) == value
                ),
                None,
            )
            if reason:
                raise ValueError(f"optimizer.table_optimizer 'rowwise' {reason}")
        if reason and self.parallel.table_update == "touched":
            raise ValueError(f"parallel.table_update 'touched' {reason}. Set it to auto")
        if self.parallel.table_weights == "host" and (reason or self.parallel.table_update == "dense"):
            reason = reason or "parallel.table_update 'dense' turns off"
            raise ValueError(f"parallel.table_weights 'host' takes the touched update, which {reason}. Set it to auto")
        return self

    def _why_no_touched_update(self) -> str | None:
        if not self.parallel.offload_tables:
            return "runs on the host, so it needs parallel.offload_tables"
        if self.parallel.table_exchange != "rows":
            return "needs parallel.table_exchange 'rows'"
        beta1, beta2 = self.optimizer.betas_of_tables
        if beta1 >= beta2 and not self.has_rowwise_tables:
            names = "optimizer.beta1 to be below optimizer.beta2"
            names = "the first of optimizer.table_betas to be below the second" if self.optimizer.table_betas else names
            return f"needs {names}, so that an idle row comes to rest"
        return None

    @property
    def has_rowwise_tables(self) -> bool:
        return self.optimizer.table_optimizer == "rowwise" and self.model.architecture.has_tables

    @property
    def updates_touched_rows(self) -> bool:
        """Whether the tables' update is `touched`, once `auto` is resolved."""
        if not self.model.architecture.has_tables or self._why_no_touched_update():
            return False
        choice = (
            "touched"
            if self.parallel.table_weights == "host" or self.has_rowwise_tables
            else self.parallel.table_update
        )
        return choice == "touched" or (choice == "auto" and self.optimizer.eps <= TOUCHED_UPDATE_MAX_EPS)

    @property
    def keeps_tables_on_host(self) -> bool:
        """Whether `parallel.table_weights` is `host`, once `auto` is resolved."""
        choice, is_hashed = (
            self.parallel.table_weights,
            any(tables.is_hashed for tables in self.model.architecture.table_sets),
        )
        is_chosen = choice == "host" or (choice == "auto" and is_hashed) or self.has_rowwise_tables
        return self.updates_touched_rows and is_chosen

    @property
    def masks_attention(self) -> bool:
        """Whether attention hides more than the later tokens."""
        windows = (block.mixer.window or math.inf for block in self.model.architecture.blocks)
        return self.data.mask_documents or min(windows) < self.data.seq_len

    @property
    def run_path(self) -> Path:
        return user_path(self.run_dir)

    @property
    def tokens_per_step(self) -> int:
        """Of the first phase."""
        return self.train.global_batch_size * self.data.seq_len

    @property
    def total_steps(self) -> int:
        return self.train.steps or self.pace.steps_until(self.train.tokens or 0)

    @property
    def total_tokens(self) -> int:
        return self.pace.tokens_after(self.total_steps)

    @property
    def pace(self) -> Pace:
        starts = [0, *(phase.after_tokens for phase in self.data.phases)]
        return Pace(starts, [phase.tokens_per_step for phase in self.by_phase.values()])

    @property
    def by_phase(self) -> dict[int, "RunConfig"]:
        """From 1, each as the config of a run that has no other phase."""
        if not self.data.phases:
            return {1: self}
        configs = [self.model_copy(update={"data": self.data.model_copy(update={"phases": []})})]
        for phase in self.data.phases:
            data = phase.model_dump(include={"seq_len"}, exclude_none=True)
            data |= {"path": None, "blend": phase.blend, "source": []} if phase.blend else {}
            train = phase.model_dump(include={"global_batch_size", "micro_batch_size"}, exclude_none=True)
            last = configs[-1]
            sections = {"data": last.data.model_copy(update=data), "train": last.train.model_copy(update=train)}
            configs.append(last.model_copy(update=sections))
        return dict(enumerate(configs, start=1))

    def after(self, tokens: int) -> "RunConfig":
        """The phase of the step that follows this many tokens."""
        return self.by_phase[self.pace.phase_after(tokens)]
