"""What the validations that a run has recorded still mean for the launch that takes it up."""

from pretrain.config.effects import validation_settings
from pretrain.config.schema import RunConfig
from pretrain.data.phases import PhasedData, validation_text
from pretrain.runs.opening import Opening
from pretrain.runs.records import Record
from pretrain.runs.schedule import Schedule


def with_outdated_marked(records: list[Record], opening: Opening, data: PhasedData) -> list[Record]:
    """So that a curve does not join losses which were measured differently."""
    saved = opening.saved
    before, now = saved.config if opening.parent else saved.phase_config, data.phases[saved.place.phase].config
    if _sequences_of(before) != _sequences_of(now):
        # The digest of the text does not cover how it is cut.
        return [record | {"val_text": "earlier"} if "val_loss" in record else record for record in records]
    if validation_settings(saved.config) != validation_settings(opening.config):
        return [{"val_text": "earlier"} | record if "val_loss" in record else record for record in records]
    return records


def validates_first(records: list[Record], opening: Opening, data: PhasedData, schedule: Schedule) -> bool:
    """Whether the step that the launch starts from still has to be validated."""
    step, text = opening.step, validation_text(data, opening.saved.place.phase)
    last = records[-1] if records and records[-1].get("step") == step else {}
    is_scored = "val_loss" in last and last.get("val_text", text) == text
    is_scored &= "tasks" in last or not schedule.scores_tasks(step)
    is_owed = schedule.validates(step) and not is_scored
    if not opening.parent:
        return bool(opening.checkpoint and is_owed)
    # So that a curve on new text begins where the branch does.
    texts = (record.get("val_text") for record in reversed(records) if "val_loss" in record)
    return is_owed or bool(opening.config.validation.every_steps and next(texts, None) != text)


def _sequences_of(config: RunConfig) -> tuple[int, bool]:
    return config.data.seq_len, config.data.mask_documents
