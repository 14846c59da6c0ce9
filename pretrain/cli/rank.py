"""The command line of one rank, as the deepspeed launcher, srun and `pretrain train` start it."""

import os
import sys
import time

from pretrain.runtime.signals import StopRequest


def main() -> None:
    stop = StopRequest()  # before any import that takes time

    import click

    from pretrain.cli import options
    from pretrain.common.errors import UserError

    @click.command(help="Train as one rank of a job, and resume if the run directory has a checkpoint.")
    @options.config
    @options.overrides
    @options.allow_changes
    @options.from_step
    @click.option("--local_rank", hidden=True, expose_value=False)
    def rank(name: str, overrides: tuple[str, ...], allow_changes: bool, from_step: int | None) -> None:
        from pretrain.evaluation.scorers import open_scorer
        from pretrain.runs.resume import ResumeOptions
        from pretrain.train.rank import run_rank

        run_rank(name, overrides, ResumeOptions(allow_changes, from_step), stop, open_scorer)

    try:
        rank(standalone_mode=False)
    except (click.ClickException, UserError) as error:
        usage = isinstance(error, click.ClickException)
        if usage and os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) != "0":
            time.sleep(2)  # rank 0 prints the error, and the launcher kills it as soon as another rank exits
        else:
            click.echo(
                f"Error: {error.format_message() if isinstance(error, click.ClickException) else error}", err=True
            )
        sys.exit(2)


if __name__ == "__main__":
    main()
