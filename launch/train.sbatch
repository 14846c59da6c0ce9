#!/bin/bash
# A training job, by default for nodes of eight H800s. `pretrain submit` fills in the parts in double braces.
# It runs one task a GPU and no launcher: under srun, deepspeed's own dies of a signal without passing it on.
{{options}}
#SBATCH --requeue
#SBATCH --open-mode=append

# Preemption sends TERM to this script too, which must outlive the ranks' last save.
trap : TERM USR1

{{setup}}

# JOB holds the snapshot of code and config that every start of this job runs.
{{variables}}
export PYTHONPATH="$JOB/code${PYTHONPATH:+:$PYTHONPATH}"

# A node's name need not resolve, so ask Slurm for its address.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
MASTER_ADDR=$(scontrol show node "$first_node" | grep -o 'NodeAddr=[^ ]*' | cut -d = -f 2)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
# srun gives only the highest exit code, so rank 0 leaves its own in a file.
export PRETRAIN_EXIT_FILE="$JOB/exit-code" PRETRAIN_ALERT_COMMAND PRETRAIN_NODE_CHECK

"$PYTHON" -P -m pretrain.cli.requeue before "$JOB" "$MAX_IDLE_STARTS" || exit
# Slurm would bind a rank to CPUs by its number. Each binds itself to those next to its GPU instead.
# When one rank dies, the others get time to name it and to save their stacks.
srun --kill-on-bad-exit=0 --wait=30 --cpu-bind=none --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    "$PYTHON" "$JOB/code/launch/pretrain.py" --config "$JOB/config.json" {{flags}}
exec "$PYTHON" -P -m pretrain.cli.requeue after "$JOB" "$MAX_IDLE_STARTS"
