"""The loader's time for every full-size preset, by `plan --trace`, as a share of the predicted step on H800s."""

from pretrain.config.layout import layout_for
from pretrain.config.load import load_config, presets
from pretrain.plan.hardware import GPUS, speeds_of
from pretrain.plan.step_time import StepModel
from pretrain.report.table import Table
from pretrain.trace.launch import trace_step

FULL_SIZE_TOKENS = 10**9


def main():
    rows, seconds_by_work = [], {}
    for name in presets():
        config = load_config(name)
        if config.total_tokens < FULL_SIZE_TOKENS or config.train.init_from:
            continue
        row = [name]
        for gpus in (8, 64):
            layout = layout_for(config, gpus)
            # Presets that route the same rows are traced once.
            tables = tuple((own.index, len(own.module_names)) for own in config.model.architecture.table_sets)
            if (work := (tables, layout, config.data.seq_len)) not in seconds_by_work:
                seconds_by_work[work] = trace_step(config, gpus, GPUS["H800"].generation)["loader_seconds"]
            step = sum(StepModel(config, layout, speeds_of("H800", None), 8, on_gpu=True).seconds().values())
            row += [f"{1000 * seconds_by_work[work]:.0f}", f"{seconds_by_work[work] / step:.0%}"]
        rows.append(row)
    print(Table(["preset", "ms on 8", "of the step", "ms on 64", "of the step"], rows).as_text())


if __name__ == "__main__":
    main()
