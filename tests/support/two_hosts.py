"""The hosts `one` and `two`: namespaces on a private wire, each of which resolves its own name to 127.0.1.1."""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from tests.support.commands import run, wait_for

ADDRESSES = {"one": "10.0.0.1", "two": "10.0.0.2"}
NAMESPACES = ["--net", "--uts", "--mount", "--pid"]
# Like pdsh over ssh, it runs the command on each host with a login's bare environment.
PDSH = """#!/bin/bash
hosts=$5; shift 5; command="$*"; number=0; started=()
for host in ${{hosts//,/ }}; do
    nsenter --target "$(cat {folder}/$host.pid)" {namespaces} \\
        env -i PATH=/usr/bin:/bin HOME="$HOME" CUDA_VISIBLE_DEVICES= bash -c "${{command//%n/$number}}" &
    started+=($!); number=$((number + 1))
done
code=0
for process in "${{started[@]}}"; do wait "$process" || code=$?; done
exit $code
"""


@contextmanager
def two_hosts(folder):
    """Leaves a `pdsh` that reaches them in `folder`. Whatever runs on them is killed on the way out."""
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        pytest.skip(f"{missing[0]} is not installed")
    if run(["unshare", *NAMESPACES, "--fork", "ip", "link", "add", "type", "veth"]).code:
        pytest.skip("two private hosts need root, namespaces and veth")
    with ExitStack() as stack:
        pids = {host: stack.enter_context(_host(host, folder)) for host in ADDRESSES}

        def ip(host, command):
            run(["nsenter", "--target", pids[host], "--net", "ip", *command.split()]).ok()

        ip("one", f"link add name wire-one type veth peer name wire-two netns {pids['two']}")
        for host, address in ADDRESSES.items():
            ip(host, f"address add {address}/24 dev wire-{host}")
            ip(host, f"link set wire-{host} up")
            ip(host, "link set lo up")
        (folder / "pdsh").write_text(PDSH.format(folder=folder, namespaces=" ".join(NAMESPACES)))
        (folder / "pdsh").chmod(0o755)
        yield


@contextmanager
def _host(name, folder):
    names, ready = folder / f"{name}.hosts", folder / f"{name}.ready"
    addresses = ADDRESSES | {name: "127.0.1.1", "localhost": "127.0.0.1"}
    names.write_text("".join(f"{address} {host}\n" for host, address in addresses.items()))
    start = f"hostname {name} && mount --bind {names} /etc/hosts && touch {ready} && exec sleep infinity"
    process = subprocess.Popen(["unshare", *NAMESPACES, "--fork", "--mount-proc", "--kill-child", "sh", "-c", start])
    try:
        wait_for(ready.exists, 30)
        pid = psutil.Process(process.pid).children()[0].pid
        (folder / f"{name}.pid").write_text(str(pid))
        yield pid
    finally:
        process.kill()
        process.wait()
