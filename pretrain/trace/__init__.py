"""`plan --trace`: the real trainer as one rank of many, on a machine that has neither their GPUs nor their memory."""
