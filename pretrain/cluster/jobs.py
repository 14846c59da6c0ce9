"""Fills in the job scripts of launch/, and submits them with a snapshot of the code."""

import datetime
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pretrain
from pretrain.cluster.node_check import CHECK_VARIABLE
from pretrain.cluster.queue import JOB_FOLDER, JOB_ID
from pretrain.cluster.site import Site
from pretrain.common.errors import UserError
from pretrain.common.files import bundled, write_json, write_text, writing
from pretrain.config.layout import layout_for
from pretrain.config.plugin_files import copies_in, read_plugins, write_copies
from pretrain.config.schema import RunConfig
from pretrain.runs.alerts import COMMAND_VARIABLE
from pretrain.runs.resume import ResumeOptions

# The layout is checked before submitting, so these have options of their own.
LAYOUT_OPTIONS = ("nodes", "ntasks", "ntasks-per-node", "array")
# Slurm refuses each pair together.
REPLACES = {"gres": "gpus-per-node", "mem-per-cpu": "mem", "mem-per-gpu": "mem"}
# These say which cluster to talk to.
KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")
RANK_VARIABLES = "RANK|LOCAL_RANK|WORLD_SIZE"
# What Slurm, or a cluster's prolog, sets for one allocation.
JOB_VARIABLES = (
    "(SLURM|SLURMD|SRUN|PMI|PMIX)_.*|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|OMP_NUM_THREADS|MASTER_(ADDR|PORT)"
)


@dataclass(frozen=True)
class Job:
    folder: Path
    script: str
    config: RunConfig | None = None


def training(config: RunConfig, site: Site, nodes: int, resume: ResumeOptions) -> Job:
    layout_for(config, nodes * site.tasks, site.tasks)
    if site.tasks % config.parallel.tensor and site.gpus_per_node:
        raise UserError(
            f"parallel.tensor {config.parallel.tensor} must divide the number of tasks per node, {site.tasks}."
        )
    if (limit := _seconds(str(site.sbatch.get("time", site.time)))) and limit <= 2 * site.save_seconds:
        # A signal sent a whole time limit in advance would stop the job as soon as it starts.
        site = site.model_copy(update={"save_seconds": limit // 4})
    folder = _new_folder(config.run_path, "train")
    options = {
        "job-name": config.run_path.name,
        "nodes": nodes,
        "ntasks-per-node": site.tasks,
        "gpus-per-node": site.gpus_per_node or None,
        "mem": site.memory,
        "signal": f"USR1@{site.save_seconds}",
    }
    commands = {COMMAND_VARIABLE: site.alert_command, CHECK_VARIABLE: site.node_check}
    given = {name: command for name, command in commands.items() if command}
    parts = _parts(site, folder, options, MAX_IDLE_STARTS=site.max_idle_starts, **given)
    return Job(
        folder, _fill("train.sbatch", parts | {"flags": shlex.join(resume.arguments() + _trust(config))}), config
    )


def preparation(config: RunConfig, site: Site, parts: int) -> list[Job]:
    """An array of parts, then their merge."""
    if not (config.data.path and config.data.source):
        raise UserError("Preparing data needs data.path and data.source.")
    line = " ".join(['pretrain prepare --config "$JOB/config.json"', *_trust(config)])
    array = {"job-name": "prepare", "array": f"1-{parts}"}
    return [
        commands(config.run_path, site, [f'{line} --part "$SLURM_ARRAY_TASK_ID/{parts}"'], array, config),
        commands(config.run_path, site, [line], {"job-name": "merge"}, config),
    ]


def commands(
    parent: Path, site: Site, lines: Sequence[str], options: Mapping[str, Any], config: RunConfig | None = None
) -> Job:
    folder = _new_folder(parent, options["job-name"])
    # A small job must not claim a whole node's memory, nor the cluster's default, which may be tiny.
    parts = _parts(site, folder, {"nodes": 1, "ntasks-per-node": 1, "mem": site.command_memory, **options})
    return Job(folder, _fill("commands.sbatch", parts | {"commands": "\n".join(lines)}), config)


def on_whole_node(parent: Path, site: Site, name: str, line: str) -> Job:
    """One command that starts its own ranks, with all that a training job would have of a node."""
    options = {"job-name": name, "gpus-per-node": site.gpus_per_node or None, "mem": site.memory}
    return commands(parent, site.model_copy(update={"cpus_per_task": site.cpus_per_task * site.tasks}), [line], options)


def submit_chain(jobs: Sequence[Job], after: Sequence[str] = ()) -> list[str]:
    """Each job starts once the one before has succeeded, and the first once those `after` have."""
    numbers: list[str] = []
    for job in jobs:
        awaited = numbers[-1:] or after
        numbers.append(submit(job, ":".join(["afterok", *awaited]) if awaited else None))
    return numbers


def submit(job: Job, dependency: str | None = None) -> str:
    if not shutil.which("sbatch"):
        raise UserError("sbatch was not found. Run this on a login node, or add --dry-run to see the job.")
    waiting = [f"--dependency={dependency}", "--kill-on-invalid-dep=yes"] if dependency else []
    try:
        with writing(job.folder):
            _write_snapshot(job)
        # Not tried again, since an sbatch that times out may still have queued the job.
        number = _sbatch("--parsable", *waiting, str(job.folder / "job.sbatch")).strip().split(";")[0]
    except BaseException:
        shutil.rmtree(job.folder, ignore_errors=True)
        raise
    write_text(job.folder / JOB_ID, number)
    return number


def job_size(folder: Path) -> tuple[int, int]:
    """The nodes of a submitted job, and the tasks on each."""
    options = dict(re.findall(r"^#SBATCH --([a-z-]+)=([0-9]+)$", (folder / "job.sbatch").read_text(), re.MULTILINE))
    return int(options["nodes"]), int(options["ntasks-per-node"])


def rehearse(job: Job, *options: str) -> None:
    """Asks Slurm whether it would take the job, if it is there to ask."""
    if shutil.which("sbatch"):
        _sbatch("--test-only", *options, script=job.script)


def _trust(config: RunConfig) -> list[str]:
    """A job runs its copies of the plugins that it was submitted with."""
    return ["--trust-plugins"] if config.plugins else []


def _write_snapshot(job: Job) -> None:
    folders = {"pretrain": Path(pretrain.__file__).parent, "launch": bundled("launch"), "configs": bundled("configs")}
    for name, folder in folders.items():
        for file in folder.rglob("*"):
            if file.is_file() and not {"__pycache__", "bundled"} & set(file.relative_to(folder).parts):
                copy = job.folder / "code" / name / file.relative_to(folder)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
    if job.config:
        write_copies(job.folder, read_plugins(job.config.plugins))
        copies = {"plugins": copies_in(job.folder, job.config.plugins)}
        write_json(job.folder / "config.json", job.config.model_dump() | copies)
    write_text(job.folder / JOB_FOLDER, str(job.folder))
    write_text(job.folder / "job.sbatch", job.script)


def _sbatch(*arguments: str, script: str = "") -> str:
    done = subprocess.run(
        ["sbatch", *arguments], input=script, capture_output=True, text=True, env=_login_environment()
    )
    if done.returncode:
        raise UserError(f"Slurm refused the job: {done.stderr.strip()}")
    return done.stdout


def _login_environment() -> dict[str, str]:
    """A job that is submitted from another would inherit variables that srun and the ranks read as their own."""
    dropped = f"{RANK_VARIABLES}|{JOB_VARIABLES}" if "SLURM_JOB_ID" in os.environ else RANK_VARIABLES
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(KEPT_VARIABLES) or not re.fullmatch(dropped, name)
    }


def _new_folder(parent: Path, kind: str) -> Path:
    return parent.absolute() / "slurm" / f"{datetime.datetime.now():%Y%m%d-%H%M%S}-{kind}-{os.urandom(2).hex()}"


def _parts(site: Site, folder: Path, of_job: Mapping[str, Any], **variables: object) -> dict[str, str]:
    extra = {name.lstrip("-"): value for name, value in site.sbatch.items()}
    if taken := [name for name in extra if name in LAYOUT_OPTIONS]:
        raise UserError(
            f"The sbatch option {taken[0]} is set from --nodes and --tasks-per-node. Use those options instead."
        )
    options = {
        **of_job,
        "cpus-per-task": site.cpus_per_task,
        "time": site.time,
        "partition": site.partition,
        "account": site.account,
        "chdir": Path.cwd(),
        "output": str(folder).replace("%", "%%") + "/log-%j.txt",
    } | extra
    for name in extra.keys() & REPLACES.keys():
        options.pop(REPLACES[name], None)
    variables = {"JOB": folder, "PYTHON": site.python, **variables}
    return {
        "options": "\n".join(
            _directive(n, value) for n, value in options.items() if value is not None and value is not False
        ),
        "setup": "\n".join(site.setup) or "# The site file's set-up lines go here.",
        "variables": "\n".join(f"{name}={shlex.quote(str(value))}" for name, value in variables.items()),
    }


def _directive(name: str, value: object) -> str:
    if not re.fullmatch(r"[a-z][a-z-]+", name):
        raise UserError(f"{name!r} is not the long name of an sbatch option, such as qos or mail-type.")
    if not (text := str(value)).isprintable():
        raise UserError(f"The value of the sbatch option {name} has a line break or another control character.")
    if not re.fullmatch(r"[\w@%:,./=+-]+", text):
        text = '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'
    return f"#SBATCH --{name}" + ("" if value is True else f"={text}")


def _fill(template: str, parts: Mapping[str, str]) -> str:
    # In one pass, so that a value which looks like a placeholder stays as it is.
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], (bundled("launch") / template).read_text())


def _seconds(limit: str) -> int | None:
    """Reads sbatch's M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. Anything else gives None, and is left to Slurm."""
    if not (match := re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", limit)):
        return None
    fields = [int(field) for field in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
    return int(match[1] or 0) * 86_400 + sum(field * unit for field, unit in zip(fields, units, strict=False))
