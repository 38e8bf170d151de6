"""Pods in network namespaces of their own, each of which can send 1 Gbit/s: plain, compressed, encrypted and far apart.

python tests/benchmarks/shaped_link.py RESULTS [LINK...]
"""

import contextlib
import dataclasses
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import delay_switch

from gradkeel.bench import results
from gradkeel.bench.plan import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, BROADCAST, REDUCE_SCATTER, Case
from gradkeel.bench.results import OURS, Timing

sys.path.append(str(Path(__file__).resolve().parents[1]))
from support import jobs

BITS_PER_SECOND = 10**9
DELAY = 0.010  # each way
BUCKET, LARGE = 25 * 2**20, 128 * 2**20
PLAIN_PORT = 5001
CANNOT_SHAPE = 2  # an exit code
ISOLATED = ["unshare", "--user", "--map-root-user", "--net"]


@dataclasses.dataclass
class Link:
    """One job. A case `with_peer` is also timed on Gloo and, between two pods, as plain TCP."""

    setting: str
    ranks: list[int]
    cases: list[Case]
    spec: dict = dataclasses.field(default_factory=dict)
    is_delayed: bool = False


def alone(size, operation=ALL_REDUCE):
    return Case(size, operation=operation, with_peer=False, with_shared=False)


NEAR = "2 pods of 2 ranks at 1 Gbit/s"
LINKS = {
    "plain": Link(NEAR, [2, 2], [Case(BUCKET, with_shared=False)]),
    "bfloat16": Link(f"{NEAR} with bfloat16", [2, 2], [alone(BUCKET)], {"aggregation": {"compression": "bfloat16"}}),
    "tls": Link(f"{NEAR} with tls", [2, 2], [alone(BUCKET)], {"encryption": "tls"}),
    "delay": Link(
        "2 pods of 1 rank at 1 Gbit/s with 10 ms of delay",
        [1, 1],
        [
            alone(LARGE),
            Case(BUCKET, with_shared=False),
            *(alone(LARGE, operation) for operation in [ALL_GATHER, REDUCE_SCATTER, BROADCAST, ALL_TO_ALL]),
        ],
        is_delayed=True,
    ),
    "delay-4": Link("4 pods of 1 rank at 1 Gbit/s with 10 ms of delay", [1] * 4, [alone(LARGE)], is_delayed=True),
}


def address(worker):
    return f"192.0.2.{worker + 1}"


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@contextlib.contextmanager
def namespace():
    """The id of a process that holds a new one."""
    hold = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
    with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield holder.pid


def inside(holder):
    return ["nsenter", "--net", "--target", str(holder)]


def configure(holders):
    for worker, holder in enumerate(holders):
        for command in [
            "ip link set lo up",
            "ip link set wire addrgenmode none",  # so that it sends nothing until all the others are up
            f"ip address add {address(worker)}/24 dev wire",
            "ip link set wire up",
            f"tc qdisc add dev wire root tbf rate {BITS_PER_SECOND}bit burst 128k latency 50ms",
        ]:
            subprocess.run([*inside(holder), *command.split()], check=True)


@contextlib.contextmanager
def network(link):
    """Yields the namespaces' holders, by worker. Each has a device called wire."""
    with contextlib.ExitStack() as stack:
        holders = [stack.enter_context(namespace()) for _ in link.ranks]
        if link.is_delayed:
            ports = []
            for holder in holders:
                ports.append(delay_switch.open_port("wire"))
                stack.callback(os.close, ports[-1])
                ip(f"link set wire netns {holder}")
            configure(holders)
            should_stop = threading.Event()
            switch = threading.Thread(target=delay_switch.forward, args=[ports, DELAY, should_stop])
            switch.start()
            stack.callback(switch.join)
            stack.callback(should_stop.set)
        else:
            ip(f"link add wire netns {holders[0]} type veth peer name wire netns {holders[1]}")
            configure(holders)
        yield holders


def run_job(name, folder):
    link, path = LINKS[name], folder / "timings.json"
    job = jobs.write(folder, jobs.job([sys.executable, __file__, "--rank", str(path), name], link.ranks, **link.spec))
    variables = {**os.environ, "GRADKEEL_SECRET": secrets.token_hex(), "GLOO_SOCKET_IFNAME": "wire"}
    with network(link) as holders:
        workers = [
            subprocess.Popen(
                [*inside(holder), "gradkeel", "run", job, "--worker", str(worker), "--master", address(0)],
                env=variables,
            )
            for worker, holder in enumerate(holders)
        ]
        if max(worker.wait() != 0 for worker in workers):
            sys.exit(f"the job on the link {name} failed")
    return results.load(path)


def run_jobs(path, *names):
    with tempfile.TemporaryDirectory() as folder:
        timings = {name: run_job(name, Path(folder)) for name in names or LINKS}
    if {"plain", "bfloat16"} <= timings.keys():
        plain = next(each for each in timings["plain"] if each.implementation == OURS)
        work = timings["bfloat16"][0].work
        timings["bfloat16"].append(dataclasses.replace(plain, work=work, implementation="Uncompressed"))
    results.save([each for job in timings.values() for each in job], path)


def plain_tcp(size, calls):
    """What the link really carries: the first rank of each pod sends the other a tensor's bytes for each call."""
    import torch.distributed as dist

    from gradkeel.bench.timer import Implementation

    listener = socket.create_server((address(0), PLAIN_PORT)) if dist.get_rank() == 0 else None
    dist.barrier()
    if os.environ["LOCAL_RANK"] != "0":
        return Implementation("Plain TCP", "", lambda: None, lambda: None, lambda: True)
    link = listener.accept()[0] if listener else socket.create_connection((address(0), PLAIN_PORT))
    sent, received = bytes(range(256)) * (calls * size // 256), bytearray(calls * size)

    def exchange():
        sender = threading.Thread(target=link.sendall, args=[sent])
        sender.start()
        link.recv_into(received, 0, socket.MSG_WAITALL)
        sender.join()

    def clear():
        received[:] = bytes(len(received))

    return Implementation("Plain TCP", "", exchange, clear, lambda: received == sent)


def line_rate(link, case):
    """The time for the least that the busiest pod must send. The packets' headers are counted against gradkeel."""
    others = 1 - 1 / len(link.ranks)
    share = {ALL_REDUCE: 2 * others, BROADCAST: 1}.get(case.operation, others)
    if "aggregation" in link.spec:
        share /= 2
    return Timing(case.work(link.setting), "Line rate", "", [8 * share * case.size / BITS_PER_SECOND], case.size)


def run_rank(path, name):
    import torch.distributed as dist

    from gradkeel.bench import timer, torch_ranks

    link, peer_group, timings = LINKS[name], torch_ranks.join(), []
    for case in link.cases:
        calls = 2 if case.size == BUCKET else 1
        implementations = torch_ranks.implementations(case, peer_group, is_one_pod=False)
        if case.with_peer:
            implementations.append(plain_tcp(case.size, calls))
        rounds = timer.RoundRobinTimer(dist.barrier, torch_ranks.gather, 3, warm_ups=int(case is link.cases[0]))
        timings += [*rounds.time(case.work(link.setting), implementations, calls, case.size), line_rate(link, case)]
    torch_ranks.leave(timings, path)


def isolate(path, *names):
    def works(command):
        return subprocess.run([*ISOLATED, *command.split()]).returncode == 0

    if not works("tc qdisc add dev lo root tbf rate 1gbit burst 1m limit 1m"):
        sys.exit(CANNOT_SHAPE)
    if not names and not works("ip tuntap add wire mode tap"):
        print("This host cannot make a tap device, so the links with a delay are left out", file=sys.stderr)
        names = [name for name, link in LINKS.items() if not link.is_delayed]
    os.execvp(ISOLATED[0], [*ISOLATED, sys.executable, __file__, "--isolated", path, *names])


if __name__ == "__main__":
    if role := {"--isolated": run_jobs, "--rank": run_rank}.get(sys.argv[1]):
        role(*sys.argv[2:])
    else:
        isolate(*sys.argv[1:])
