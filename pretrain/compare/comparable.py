"""Which runs are seeds of one experiment, and which losses are on one scale."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pretrain.common.errors import UserError
from pretrain.common.provenance import differences, indented
from pretrain.compare.curves import Curve
from pretrain.config.effects import validation_settings
from pretrain.runs.identity import identity_differences, identity_of
from pretrain.runs.retention import guarded_spikes
from pretrain.runs.rewinds import without_rewinds
from pretrain.runs.status import rewinds_of, spikes_of

# The warm-up may grow with the budget.
BUDGET_KEYS = ("train.tokens", "optimizer.warmup_steps")


def seed_differences(first: Curve, second: Curve, apart_from: Iterable[str] = ()) -> list[str]:
    """What keeps two runs from being seeds of one experiment. Nothing is known about a CSV file."""
    if first.config is None or second.config is None:
        return []
    one, other = (
        identity_of(without_rewinds(config, rewinds_of(run.status)), run.status.get("made_from", {}))
        | {"changes during training": run.status.get("changes", [])}
        for run, config in ((first, first.config), (second, second.config))
    )
    lines = identity_differences(one, other, f"in {first.name}", f"in {second.name}", ["seed", *apart_from])
    one, other = _texts(first, second)
    return lines or differences(one, other, f"in {first.name}", f"in {second.name}")


def require_seeds(runs: Sequence[Curve], side: str, several_budgets: bool) -> None:
    for first, second in itertools.combinations(runs, 2):
        budgets_differ = several_budgets and _budget(first) != _budget(second)
        if lines := seed_differences(first, second, BUDGET_KEYS if budgets_differ else ()):
            raise UserError(
                f"The {side}'s runs are not seeds of one experiment:{indented(lines)}\nGive runs that differ only in "
                "their seed, or that have the same budgets for every seed."
            )
        if np.array_equal(first.loss, second.loss):
            raise UserError(
                f"{first.name} and {second.name} have the same losses, so one is a copy of the other. Counting both "
                "would make the confidence interval too narrow. List the run once."
            )


def same_tokenizer(first: Curve, second: Curve) -> bool:
    """True where it is unknown."""
    one, other = (run.status.get("made_from", {}) for run in (first, second))
    same_tokens = one.get("data fingerprint", 1) == other.get("data fingerprint", 2)
    return (
        same_tokens or None in (one.get("tokenizer"), other.get("tokenizer")) or one["tokenizer"] == other["tokenizer"]
    )


def why_incomparable(first: Curve, second: Curve) -> str | None:
    """A difference in length or masking is a choice of how to read the same text, so it does not count."""
    if not same_tokenizer(first, second):
        return "they have different tokenizers. Compare their bits per byte, as `pretrain report` shows them"
    if first.config is None or second.config is None:
        return None
    one, other = _texts(first, second)
    # With another length the digest differs in any case, and other training data may come with the same held-out text.
    unsure = {"data.mask_documents", *([] if first.metric == "training" else ["data"])}
    if one["data.seq_len"] != other["data.seq_len"]:
        unsure |= {"data.seq_len", "validation text"}
    if keys := [key for key in one if one[key] != other[key] and key not in unsure]:
        return (
            f"their losses are of different text (they differ in {' and '.join(keys)}). Score both on the same text "
            "with `pretrain loss`"
        )
    return None


def require_one_scale(runs: Sequence[Curve]) -> None:
    for first, second in itertools.combinations(runs, 2):
        if reason := why_incomparable(first, second):
            raise UserError(f"{first.name} and {second.name} cannot be compared, because {reason}.")


def scale_notes(runs: Sequence[Curve]) -> list[str]:
    """Why these runs' losses are not on one scale, for whatever shows them together."""
    known, reasons = [run for run in runs if run.config], dict[str, None]()
    for run in known[1:]:
        one, other = _texts(known[0], run)
        reasons |= dict.fromkeys(key for key in one if one[key] != other[key])
    if not all(same_tokenizer(first, second) for first, second in itertools.combinations(known, 2)):
        return [
            "The runs have different tokenizers, so their losses and token counts do not compare. Use bits per byte."
        ]
    return [f"The runs differ in {' and '.join(reasons)}, so their losses may not be comparable."] if reasons else []


def setting_notes(runs: Sequence[Curve]) -> list[str]:
    """What else a reader of a comparison between these runs should know."""
    configs = [run.config for run in runs if run.config]
    varied = {
        "data": {run.status["data_fingerprint"] for run in runs if "data_fingerprint" in run.status},
        "batch size": {config.train.global_batch_size for config in configs},
    }
    notes = [f"The runs differ in {name}." for name, values in varied.items() if len(values) > 1]
    notes += [f"{run.name} has {spike}." for run in runs for spike in guarded_spikes(spikes_of(run.status))]
    return notes + [note for run in runs for note in change_notes(run)]


def change_notes(run: Curve) -> list[str]:
    changes = "; ".join(run.status.get("changes", ()))
    return (
        [f"{run.name} was changed during training, so it differs from a fresh run with its config: {changes}."]
        if changes
        else []
    )


def repeated_seeds(runs: Sequence[Curve]) -> list[str]:
    seeds = [(run.config.seed, _budget(run)) for run in runs if run.config]
    return (
        ["Some runs share a seed, so the interval understates the noise between seeds."]
        if len(set(seeds)) < len(seeds)
        else []
    )


def _budget(run: Curve) -> int | None:
    return run.config.total_tokens if run.config else None


def _texts(*runs: Curve) -> list[dict[str, Any]]:
    """What each run's loss was measured on. Without a digest of that, the data and the settings stand in for it."""
    exact, texts = all("val_text" in run.final for run in runs) and runs[0].metric != "training", []
    for run in runs:
        assert run.config
        text: dict[str, Any] = {
            "data.seq_len": run.config.data.seq_len,
            "data.mask_documents": run.config.data.mask_documents,
        }
        if exact:
            text["validation text"] = run.final["val_text"]
        else:
            text["data"] = run.status.get("data_fingerprint", run.config.data.path)
            text |= validation_settings(run.config) if run.metric != "training" else {}
        texts.append(text)
    return texts
