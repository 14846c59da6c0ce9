"""The processes of a job: launcher, rendezvous, watchdog, signals and toolchain. It loads without torch."""
