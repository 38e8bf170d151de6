"""The hardware tests themselves, as far as they run without hardware: on the simulator, and on CPU ranks."""

import json
import math
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpu import verdicts
from gpu.verdicts import Ending, Outcome, Ratio, Status
from support import jobs
from support.gpus import SIMULATOR, Machine

ARCHIVE = jobs.ROOT / "build/gradkeel-gpu-tests.tar.gz"
STAND_INS = jobs.ROOT / "tests/gpu/stand_ins"
RANKS = jobs.ROOT / "tests/gpu/ranks"
PATIENT = ["--slower", "6"]  # so that no time limit ends a part on a loaded machine
MIB = 1 << 20


def slow(*values):
    """A further case of a test, which only `make test-releases` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    subprocess.run([jobs.ROOT / "scripts/test-gpu", "bundle"], check=True)
    folder = tmp_path_factory.mktemp("bundle")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder / "gradkeel-gpu-tests"


def run_bundle(bundle, folder, *options, machine=None, **variables):
    """On that simulated machine, or on CPU ranks. The result also has `parts`, from the results file."""
    place = ["--nccl", SIMULATOR / "libnccl.so.2"] if machine else ["--cpu"]
    environment = {"PATH": "/usr/bin:/bin", "PYTHONPATH": "", **variables}
    result = subprocess.run(
        [sys.executable, bundle / "run.py", *place, "--out", folder / "out", *options],
        env=machine.env(**environment) if machine else environment,
        capture_output=True,
        text=True,
        timeout=2 * jobs.TIMEOUT,
    )
    file = folder / "out/results.json"
    result.parts = json.loads(file.read_text())["parts"] if file.exists() else {}
    result.statuses = {name: part["status"] for name, part in result.parts.items()}
    return result


def run_in_bundle(bundle, code, *arguments):
    """Runs Python that imports the runner's modules, and returns what it printed as JSON."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, cwd=bundle, text=True, timeout=jobs.TIMEOUT))


def test_the_bundle_is_small_and_needs_nothing_of_the_checkout(bundle):
    assert ARCHIVE.stat().st_size < 50 << 20
    loaded = subprocess.check_output(["ldd", *(bundle / "bin").iterdir()], text=True)
    paths = [line.split()[2] for line in loaded.splitlines() if "=>" in line and "libcuda.so" not in line]
    assert [path for path in paths if not path.startswith((str(bundle), "/lib", "/usr/lib"))] == []
    assert not [*bundle.rglob("*gpusim*"), *bundle.rglob("stand_ins"), *bundle.rglob("libnccl.so*")]
    assert (bundle / "lib/libnccl-profiler-gradkeel.so").is_file()
    assert "Compute Sanitizer" in subprocess.getoutput(f"{bundle}/sanitizer/compute-sanitizer --version")


def test_every_part_gets_its_budget_within_eight_minutes(bundle):
    code = "from parts import *; print([PROBE_SECONDS + sum(each.budget for each in PARTS.values()), TOTAL_SECONDS])"
    planned, total = run_in_bundle(bundle, code)
    assert planned <= total < 8 * 60


@pytest.mark.parametrize(
    ("saved", "left", "limit"), [(0, 99, 10), (4, 99, 14), (50, 99, 20), (-50, 99, 10), (50, 3, 3), (0, -1, 0)]
)
def test_a_part_may_borrow_saved_time_but_not_a_later_parts(saved, left, limit):
    assert verdicts.time_limit(10, saved, left) == limit


# On the simulator


@pytest.mark.parametrize(("gpus", "nccl"), [slow(1, 23203), slow(1, 22706), (2, 22706)])
def test_the_parts_without_pytorch_pass_on_the_simulator(bundle, tmp_path, gpus, nccl):
    machine = Machine(tmp_path, gpus, nccl=nccl)
    result = run_bundle(bundle, tmp_path, "--only", "contract", "c", *PATIENT, machine=machine)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.parts["contract"]["figures"]["passed"] > 0
    assert result.stdout.count("sum 2 4 on GPU-") == 2
    assert machine.records("misuse") == []


def test_with_too_old_an_nccl_the_advice_comes_once_and_only_the_other_parts_run(bundle_with_made_up_steps, tmp_path):
    need_it = ["c", "sanitizer", "collectives", "one-queue", "training", "bandwidth", "contract", "steps"]
    variables = {"PYTHONPATH": str(STAND_INS), "STEP_SECONDS": json.dumps({"plain": 1, "watched": 1})}
    machine = Machine(tmp_path, 2, nccl=22705)
    result = run_bundle(bundle_with_made_up_steps, tmp_path, "--only", *need_it, *PATIENT, machine=machine, **variables)
    assert (result.statuses, result.returncode) == (dict.fromkeys(need_it, "not_run"), 1), result.stdout
    assert result.stdout.startswith("The sidecar needs NCCL 2.27.6 or later, and ")
    assert (result.stdout.count(" is 2.27.5"), result.stdout.count("--nccl")) == (1, 1)
    assert result.stdout.splitlines()[-1] == "steps: NOT RUN"
    assert list(result.parts["steps"]["figures"]["DDP"]["seconds"]) == ["plain", "control", "watched"]


def test_a_part_that_fails_fails_the_run(bundle, tmp_path):
    faults = {"GPU_SIM_FAULTS": "ncclAllReduce:error=3"}
    result = run_bundle(bundle, tmp_path, "--only", "c", *PATIENT, machine=Machine(tmp_path, 1), **faults)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (1, "c: FAILED")
    assert "ncclAllReduce failed" in (tmp_path / "out/output.log").read_text()


def test_a_part_that_hangs_is_ended_and_the_next_still_runs(bundle, tmp_path):
    options = ["--only", "c", "contract", "--slower", "0.02"]
    faults = {"GPU_SIM_FAULTS": "ncclAllReduce:stall"}
    result = run_bundle(bundle, tmp_path, *options, machine=Machine(tmp_path, 1), **faults)
    assert result.statuses == {"c": "failed", "contract": "failed"}
    assert result.parts["c"]["notes"] == ["it had not ended at its time limit"]


def test_a_pytorch_without_cuda_is_named(bundle, tmp_path):
    result = run_bundle(bundle, tmp_path, machine=Machine(tmp_path, 1))
    assert result.returncode == 1
    assert "needs PyTorch with CUDA" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--only", "contract"], "--cpu cannot run contract"),
        (["--slower", "0"], "--slower needs a number above 0"),
        (["--nccl", "libnccl.so.2"], "--cpu uses no NCCL"),
    ],
)
def test_bad_options_are_refused(bundle, tmp_path, options, message):
    result = run_bundle(bundle, tmp_path, *options)
    assert result.returncode == 2
    assert message in result.stderr


FAULTS = [*verdicts.MISMATCHES, *verdicts.HANGS]


@pytest.mark.parametrize(
    ("gpus", "nccl", "faults"), [(1, 22705, FAULTS), slow(3, 22809, ["wrong-root", "skipped-call"])]
)
def test_every_fault_is_named_through_the_bundles_plugin(bundle, tmp_path, gpus, nccl, faults):
    """Each on a machine of its own, all at once, since they mostly wait for a timeout.

    The plugin asks NCCL 2.27 for kernel events only if the part says so.
    """

    def run(fault):
        (folder := tmp_path / fault).mkdir()
        machine = Machine(folder, gpus, nccl=nccl)
        return run_bundle(bundle, folder, "--only", fault, "--slower", "2", machine=machine, PYTHONPATH=str(STAND_INS))

    with ThreadPoolExecutor(len(faults)) as pool:
        for fault, result in zip(faults, pool.map(run, faults), strict=True):
            assert result.statuses.get(fault) in ("passed", "missed"), result.stdout + result.stderr


@pytest.mark.parametrize(("gpus", "nccl"), [(1, 22705), (2, 22809)])
def test_restarts_in_place_pass_on_the_simulator(bundle, tmp_path, gpus, nccl):
    machine = Machine(tmp_path, gpus, nccl=nccl)
    result = run_bundle(bundle, tmp_path, "--only", "restart", *PATIENT, machine=machine, PYTHONPATH=str(STAND_INS))
    assert result.statuses == {"restart": "passed"}, result.stdout + result.stderr
    first, _, last = result.parts["restart"]["figures"]["attempts"]
    assert first["standbys"] >= 2
    assert min(last["used_bytes"]) > (256 + 64) * MIB


COUNTED_ON_THE_SIMULATOR = """
import torch, common, correct
device = common.set_up("cuda")
torch.distributed.init_process_group("nccl")
torch.distributed.reduce(torch.ones(correct.REDUCED), 0)
correct.still_watched_and_nobody_waits(device)
try:
    correct.still_watched_and_nobody_waits(device)
except AssertionError as error:
    print(error)
"""


def test_the_plugins_count_of_bytes_must_be_exact(tmp_path):
    environment = Machine(tmp_path, 2, nccl=22809).env(PYTHONPATH=f"{STAND_INS}:{RANKS}")
    command = [sys.executable, "-c", COUNTED_ON_THE_SIMULATOR]
    result = jobs.run("--gpus", "0,1", "--aggregation", "none", "--", *command, env=environment)
    message = "counted {'reduce': 9324.0}, and not {'reduce': 6216}"
    assert jobs.succeeded(result) == [f"[rank {rank}] {message}" for rank in (0, 1)]


SERVED_ON_THE_SIMULATOR = """
import sys, torch.distributed as dist, served
from support.gpu_tensors import OnGpu, driver
dist.init_process_group("gradkeel")
move = lambda tensor, device: OnGpu.of(tensor)
served.communicators_made_while_collectives_run(driver().device, None, move)
served.send_beside_a_collective(driver().device, None, move)
served.reversed_world = dist.new_group
try:
    served.communicators_made_while_collectives_run(driver().device, None, move)
except AssertionError as error:
    print(error)
"""


def test_the_new_group_makes_a_communicator_and_one_of_the_same_ranks_fails_the_check(tmp_path):
    (logs := tmp_path / "logs").mkdir()
    variables = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{logs}/%p", "SIDECAR_NCCL_LOGS": str(logs)}
    machine = Machine(tmp_path, 2)
    environment = machine.env(PYTHONPATH=f"{jobs.ROOT}/tests:{RANKS}", **variables)
    result = jobs.run("--gpus", "0,1", "--", sys.executable, "-c", SERVED_ON_THE_SIMULATOR, env=environment)
    assert jobs.succeeded(result) == [f"[rank {rank}] the new group made these communicators: []" for rank in (0, 1)]
    assert machine.records("misuse") == []


@pytest.fixture(scope="module")
def bundle_with_made_up_steps(bundle, tmp_path_factory):
    copy = shutil.copytree(bundle, tmp_path_factory.mktemp("steps") / "bundle")
    shutil.copy(STAND_INS / "timed.py", copy / "ranks")
    return copy


def run_steps(bundle, folder, gpus, seconds, **variables):
    variables |= {"PYTHONPATH": str(STAND_INS), "STEP_SECONDS": json.dumps(seconds)}
    return run_bundle(bundle, folder, "--only", "steps", *PATIENT, machine=Machine(folder, gpus), **variables)


@pytest.mark.parametrize(("gpus", "reduced", "status"), [(1, 1.06, "missed"), (2, 1.04, "passed")])
def test_steps_are_judged_and_each_way_gets_its_own_memory(bundle_with_made_up_steps, tmp_path, gpus, reduced, status):
    result = run_steps(bundle_with_made_up_steps, tmp_path, gpus, {"plain": 1, "watched": 1.005, "reduced": reduced})
    assert (result.statuses, result.returncode) == ({"steps": status}, status == "missed"), result.stdout
    assert ("took turns on one GPU" in result.stdout) == (gpus == 1)
    ranks_per_gpu, context = 2 // gpus, 256 * MIB
    for model, tensors in [("DDP", 100 * MIB), ("FSDP2", 60 * MIB)]:
        memory = result.parts["steps"]["figures"][model]["gpu_bytes"]
        plain = ranks_per_gpu * (context + tensors)
        assert memory["plain"] == memory["control"] == memory["watched"] == [plain] * gpus
        assert min(memory["reduced"]) > plain + ranks_per_gpu * context  # the sidecar's, and its buffer


def test_a_way_that_dies_or_is_not_what_it_claims_fails_and_the_others_are_measured(
    bundle_with_made_up_steps, tmp_path
):
    result = run_steps(bundle_with_made_up_steps, tmp_path, 2, {"plain": 1, "watched": 1}, PLUGIN_COUNTS_NOTHING="1")
    steps = result.parts["steps"]
    assert steps["status"] == "failed"
    assert steps["notes"][0].startswith("reduced: ")
    assert steps["notes"][1].startswith("watched: its collectives were {'counted': False")
    assert list(steps["figures"]["FSDP2"]["seconds"]) == ["plain", "control"]


# On CPU ranks, with the real PyTorch


@pytest.mark.parametrize(
    "part", ["collectives", *map(slow, ["one-queue", "training", "own-group", "no-alarm", "wrong-root"])]
)
def test_the_parts_with_pytorch_pass_on_the_cpu_against_gloo(bundle, tmp_path, part):
    result = run_bundle(bundle, tmp_path, "--only", part, *PATIENT)
    assert (result.returncode, result.statuses) == (0, {part: "passed"}), result.stdout + result.stderr


@pytest.mark.slow  # it only rehearses a measurement on hardware
def test_bandwidth_is_measured_on_the_cpu(bundle, tmp_path):
    result = run_bundle(bundle, tmp_path, "--only", "bandwidth", *PATIENT)
    assert result.statuses["bandwidth"] != "failed", result.stdout  # the others depend on this machine's speed
    (row,) = result.parts["bandwidth"]["figures"]["seconds"]
    assert (row["mebibytes"], len(row["sidecar"]), len(row["pytorch"])) == (25, 15, 15)


ONE_WAY = """
import contextlib, json, math, pathlib, sys, launch, turns
machine = launch.Machine([], None, pathlib.Path(sys.argv[1]), lambda line: print(line, file=sys.stderr), slower=6)
with contextlib.ExitStack() as stack:
    way = turns.Way("reduced", machine, math.inf, stack)
    way.connect()
    seconds = [way.prepare(model) for model in turns.MODELS]
    way.check()
    way.disconnect()
    print(json.dumps([seconds, way.finish().codes]))
"""


@pytest.mark.slow  # it only rehearses a measurement on hardware
def test_both_models_train_when_asked_on_the_cpu(bundle, tmp_path):
    seconds, codes = run_in_bundle(bundle, ONE_WAY, tmp_path)
    assert ([each > 0 for each in seconds], codes) == ([True, True], [0, 0])


# The verdicts


def ending(*lines, codes=(0, 0), at=0):
    return Ending(list(codes), [(at, line) for line in lines])


def reported(rank=0, **values):
    return f"[rank {rank}] RESULT {json.dumps(values)}"


PASSED_CASE = reported(case="a", error=None)


@pytest.mark.parametrize(
    ("found", "status"),
    [
        (ending(PASSED_CASE, "[rank 0] it has waited", "gradkeel: warning: GPU 0 is busy"), Status.PASSED),
        (ending(), Status.FAILED),
        (ending(PASSED_CASE, codes=[0, 1]), Status.FAILED),
        (ending(PASSED_CASE, codes=[0, None]), Status.FAILED),
        (ending(reported(1, case="a", error="counted 3, and not 4"), PASSED_CASE), Status.FAILED),
        (ending(PASSED_CASE, "gradkeel: warning: rank 0 has waited 10 s in allreduce #1 for rank 1"), Status.FAILED),
        (ending(PASSED_CASE, "gradkeel: warning: their collectives had failed: ranks disagree: "), Status.FAILED),
    ],
)
def test_a_correct_program_passes_only_with_every_case_and_no_alarm(found, status):
    assert verdicts.judge_cases(found).status == status


BEGUN = [reported(rank, fault_at=0) for rank in range(3)]
CALL = "allreduce #4 (1024 x int32, sum)"
DISAGREE = f"ranks disagree: ranks 0-1 called {CALL}; rank 2 called "
TIMED_OUT = f"{CALL} timed out after 5 s waiting for rank 2"
NO_CALL = "Rank 2 (node a, GPU 2) is running, but has not made the call"
WATCHDOG = "[rank 0] Watchdog caught collective operation timeout"
MESSAGES = {
    "wrong-count": [DISAGREE + "allreduce #4 (2048 x int32, sum)"],
    "wrong-type": [DISAGREE + "allreduce #4 (1024 x float32, sum)"],
    "wrong-root": [
        "ranks disagree: ranks 0-1 called broadcast #4 (1024 x int32, root 0); "
        "rank 2 called broadcast #4 (1024 x int32, root 2)"
    ],
    "wrong-operation": [DISAGREE + "broadcast #4 (1024 x int32, root 0)"],
    "skipped-call": [TIMED_OUT, NO_CALL, "Stack of rank 2:", '  File "faulty.py", line 23, in load_batch_for_ever'],
    "frozen-rank": [TIMED_OUT, "Rank 2 (node a, GPU 2) is frozen by a signal or a debugger"],
    "gpu-behind": [TIMED_OUT, "Rank 2 (node a, GPU 2) has made the call, but its GPU is still at the work ahead of it"],
    "pytorch-timeout": [f"rank 0 has waited 5 s in {CALL} for rank 2", NO_CALL],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_passes_only_if_gradkeel_ends_the_job_and_names_it(fault):
    def judge(messages, prefix="gradkeel: ", before=(*BEGUN, WATCHDOG), codes=(1,), at=1):
        lines = [*before, *(prefix + each for each in messages)]
        return verdicts.judge_fault(fault, ending(*lines, codes=codes, at=at), 3).status

    right = MESSAGES[fault]
    assert judge(right) == Status.PASSED
    assert judge(right, at=2.5) == (Status.MISSED if fault in verdicts.MISMATCHES else Status.PASSED)
    assert judge(right, before=BEGUN) == (Status.FAILED if fault == "pytorch-timeout" else Status.PASSED)
    assert judge(right, codes=[0]) == judge(right, codes=[None]) == Status.FAILED
    assert judge(right, prefix="[rank 0] ") == Status.FAILED
    assert judge(right, before=[*BEGUN[1:], WATCHDOG]) == Status.FAILED
    assert judge([each.replace("ank 2", "ank 1") for each in right]) == Status.FAILED
    for left_out in right:
        assert judge([each for each in right if each != left_out]) == Status.FAILED
    for other in MESSAGES.keys() - {fault, "skipped-call"}:  # whose message also fits PyTorch's timeout
        assert judge(MESSAGES[other]) == Status.FAILED


def test_restarts_pass_only_in_place_with_no_growth_and_no_context_in_a_standby():
    def judge(*more, grown_mib=32, contexts=0, launcher=7, codes=(0,), seen=2):
        lines = [reported(attempt=0, launcher=7, ready_at=1), reported(killed_at=2)]
        lines += [reported(attempt=1, launcher=launcher, ready_at=5), *more]
        attempts = [verdicts.Attempt([0, 0], 2, contexts), verdicts.Attempt([0, grown_mib * MIB], 2, 0)]
        return verdicts.judge_restarts(ending(*lines, codes=codes), attempts[:seen], 1)

    assert (judge().status, judge().figures["restart_seconds"]) == (Status.PASSED, [3])
    for wrong in [{"grown_mib": 33}, {"contexts": 1}, {"launcher": 8}, {"codes": [1]}, {"seen": 1}, {"seen": 0}]:
        assert judge(**wrong).status == Status.FAILED, wrong
    condemned = judge("gradkeel: GPU 0 (GPU-1f) reported Xid 46: it has stopped processing", codes=[1], seen=1)
    assert condemned.notes[1].startswith("a GPU was found unhealthy")


@pytest.mark.parametrize(("rounds", "low", "high"), [(5, 0, math.inf), (6, 1, 6), (15, 4, 12), (100, 40, 61)])
def test_a_ratios_range_is_the_sign_tests(rounds, low, high):
    ratio = Ratio.of([2 * each for each in range(rounds, 0, -1)], [2] * rounds)
    assert (ratio.median, ratio.low, ratio.high) == ((rounds + 1) / 2, low, high)


@pytest.mark.parametrize(
    ("way", "ratios", "control", "status"),
    [
        ("watched", [1.005] * 20, 1, Status.PASSED),
        ("watched", [1.005] * 19 + [3], 1, Status.PASSED),
        ("watched", [1.015] * 20, 1, Status.MISSED),
        ("watched", [0.98, 1.02] * 10, 1, Status.UNDECIDED),
        ("watched", [1.005] * 5, 1, Status.UNDECIDED),
        ("watched", [1.005] * 20, 0.99, Status.UNDECIDED),
        ("watched", [1.015] * 20, 1.01, Status.UNDECIDED),
        ("reduced", [1.04] * 20, 1, Status.PASSED),
        ("reduced", [1.08] * 20, 1.02, Status.MISSED),
    ],
)
def test_a_steps_goal_is_met_or_missed_only_beyond_the_noise(way, ratios, control, status):
    plain = [1 + number / 10 for number in range(len(ratios))]  # a drift far larger than the goals
    times = {
        "plain": plain,
        "control": [control * each for each in plain],
        way: [ratio * each for ratio, each in zip(ratios, plain, strict=True)],
    }
    outcome = verdicts.judge_steps(Outcome(), "DDP", times, dict.fromkeys(times, ()))
    assert (outcome.status, verdicts.exit_code([outcome])) == (status, status == Status.MISSED)


@pytest.mark.parametrize(
    ("shares", "status"),
    [
        ({1: 0.1, 25: 0.96, 128: 0.96}, Status.PASSED),
        ({1: 1, 25: 0.94, 128: 1}, Status.MISSED),
        ({1: 1, 25: 1, 128: 0.5}, Status.MISSED),
        ({1: 1}, Status.FAILED),
    ],
)
def test_bandwidth_below_its_goal_fails_the_run(shares, status):
    rows = [reported(mebibytes=size, sidecar=[1 / share] * 15, pytorch=[1] * 15) for size, share in shares.items()]
    outcome = verdicts.judge_bandwidth(ending(*rows, PASSED_CASE))
    assert (outcome.status, verdicts.exit_code([outcome])) == (status, status != Status.PASSED)
