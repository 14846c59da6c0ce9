"""`deepspeed --hostfile` starts ranks over ssh, and passes on little but the NCCL* and PYTHON* variables."""

import os


def lost_variables_advice(*names: str) -> str:
    """A last line for an error that losing these variables may have caused. Empty under any other launcher."""
    # DeepSpeed's launcher alone sets this, to the number of nodes.
    if os.environ.get("CROSS_SIZE", "1") == "1":
        return ""
    return (
        f"\n`deepspeed --hostfile` does not carry your shell's {' or '.join(names)} over ssh. Write what the nodes "
        "need as NAME=VALUE lines in .deepspeed_env, in the directory where you run it."
    )
