#!/bin/bash
# Commands on one node: `tune`, a part of `prepare`, or a run's export and evaluation. `pretrain` fills in the braces.
{{options}}
#SBATCH --requeue
#SBATCH --open-mode=append

{{setup}}

{{variables}}
export PYTHONPATH="$JOB/code${PYTHONPATH:+:$PYTHONPATH}"
pretrain() { "$PYTHON" -P -m pretrain "$@"; }

set -e
{{commands}}
