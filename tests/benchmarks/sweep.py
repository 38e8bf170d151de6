"""The part of compare.py that times the all-reduce from 4 bytes to 128 MiB, and looks for cliffs.

A cliff is a jump in time between neighbouring sizes that neither their difference nor the noise explains.
"""

import dataclasses
import itertools
import statistics
from pathlib import Path

import collective_times
import reports
from collective_times import KIB, MIB

from gradkeel.bench import launch, results
from gradkeel.bench.plan import Case, Plan
from gradkeel.bench.results import OURS, Timing

LARGEST = 128 * MIB
# The sizes at which one path hands over to the next. See docs/collectives.md.
HAND_OVERS = [32 * KIB, 64 * KIB, 256 * KIB, 2 * MIB]
ODD_SIZES = [100, 1_004, 10_012, 100_004, 777_772, 3_000_004, 25 * MIB - 4]
PEERS_SIZES = [*(4**power for power in range(1, 14)), LARGEST]
# A larger jump is a cliff. A smaller one can come from a cache that the tensors no longer fit in.
MAX_JUMP = 1.5
# Of gradkeel alone, over all sizes. So a slow spell of the machine shows as noise at a size, and not as a cliff.
PASSES = 2
ROUND_SECONDS = 0.008


def all_sizes():
    """Each power of two and each hand-over, with one float32 less and one more."""
    marks = [*(2**power for power in range(2, LARGEST.bit_length())), *HAND_OVERS]
    near = {mark + step for mark in marks for step in (-4, 0, 4)}
    return sorted(size for size in near | set(ODD_SIZES) if 0 < size <= LARGEST)


def curves(timings):
    """By implementation, one timing for each size in rising order: all rounds of its fastest variant."""
    rounds = {}
    for each in timings:
        rounds.setdefault((each.implementation, each.size, each.variant), []).extend(each.seconds)
    found = {}
    for (name, size), variants in itertools.groupby(sorted(rounds), lambda key: key[:2]):
        merged = (Timing("", name, key[2], rounds[key], size) for key in variants)
        found.setdefault(name, []).append(min(merged, key=lambda each: each.median))
    return found


def quartiles(timing):
    return statistics.quantiles(timing.seconds, method="inclusive") if timing.seconds[1:] else timing.seconds * 3


def jump(smaller, larger):
    """The factor by which the time rises more than the size does, or falls. The nearest quartiles are compared."""
    (smaller_low, _, smaller_high), (larger_low, _, larger_high) = quartiles(smaller), quartiles(larger)
    return max(1.0, larger_low / smaller_high / (larger.size / smaller.size), smaller_low / larger_high)


def jumps(curve):
    """Each pair of neighbours with its jump, the worst first."""
    return sorted(((jump(*pair), *pair) for pair in itertools.pairwise(curve)), key=lambda each: -each[0])


def cliff_table(settings):
    """Each setting's worst jump, and every other that is a cliff."""
    rows = []
    for setting, found in settings.items():
        for place, (factor, *pair) in enumerate(jumps(found[OURS])):
            if place == 0 or factor > MAX_JUMP:
                ends = [f"{results.describe_size(each.size)}: {results.describe_time(each)}" for each in pair]
                rows.append([setting, *ends, f"{factor:.2f}", "yes" if factor > MAX_JUMP else "no"])
    return reports.table(["Worst jump", "From", "To", "Factor", f"A cliff (over {MAX_JUMP})"], rows)


def time_table(setting, found):
    """At the sizes that a peer has too, or with no peer at all sizes."""
    sizes = {each.size for name, curve in found.items() if name != OURS or len(found) == 1 for each in curve}
    named = (
        dataclasses.replace(each, work=Case(each.size).work(setting)) for curve in found.values() for each in curve
    )
    return results.as_table(results.compare([each for each in named if each.size in sizes], {}))


def measure(options):
    """Returns each setting's curves."""
    rounds = options.rounds or 3
    with_peers = options.cases(PEERS_SIZES, with_shared=False) if options.peers else []
    alone = [Case(size, with_peer=False, with_shared=False) for size in options.sizes or all_sizes()]

    def plan(setting, passes):
        return Plan(setting, with_peers + alone * passes, rounds, ROUND_SECONDS)

    settings = {}
    for ranks in options.ranks or [2, 4]:
        setting = f"{ranks} ranks"
        settings[setting] = collective_times.in_one_pod(options, ranks, plan(setting, PASSES), plan(setting, 0))
    for ranks in options.ranks or [4]:
        setting = collective_times.two_pods_setting(ranks // 2)
        settings[setting] = collective_times.in_two_pods(ranks // 2, plan(setting, PASSES))
    return {setting: curves(timings) for setting, timings in settings.items()}


def report(options, folder):
    """Writes sweep.json and sweep.svg, and returns the tables."""
    settings = measure(options)
    figures = {
        setting: {
            name: [{"bytes": each.size, "median": each.median, "seconds": each.seconds} for each in curve]
            for name, curve in found.items()
        }
        for setting, found in settings.items()
    }
    reports.write_json(folder / "sweep.json", figures)
    script = Path(__file__).with_name("sweep_plot.py")
    launch.run(
        [str(each) for each in [options.extras / "python", script, folder / "sweep.json", folder / "sweep.svg"]], {}
    )
    return "\n\n".join([*itertools.starmap(time_table, settings.items()), cliff_table(settings)])
