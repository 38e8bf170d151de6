"""The command line of `gradkeel bench`. The native command runs this module, with a Python that has PyTorch."""

from __future__ import annotations

import argparse
import importlib.util
import re
import shutil
import sys
from pathlib import Path

from . import launch, results
from .launch import BenchError
from .plan import Case, Plan
from .results import Timing

_EXAMPLES = """Examples:
  gradkeel bench --cpu-ranks 4
  gradkeel bench --gpus 2,3 --sizes 1Mi,256Mi --dtype bfloat16
  gradkeel bench -o json --plot ratios.svg"""

_UNITS = {"": 1, "K": 10**3, "k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}


def parse_sizes(text: str) -> list[int]:
    sizes = []
    for word in text.split(","):
        match = re.fullmatch(r"([0-9]+)(k|[KMG]i?|)B?", word)
        size = int(match[1]) * _UNITS[match[2]] if match else 0
        if size == 0 or size % 4 != 0:
            raise argparse.ArgumentTypeError(f'"{word}" is not a size in whole 4-byte values, such as 4096 or 25Mi')
        sizes.append(size)
    return list(dict.fromkeys(sizes))


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]+", text) or int(text) == 0:
        raise argparse.ArgumentTypeError(f'"{text}" is not a number from 1 up')
    return int(text)


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "gradkeel bench",
        description="Times torch.distributed.all_reduce on this machine, beside PyTorch's own backend and,\n"
        "where mpi4py is installed, Open MPI. Every result is checked.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    ranks = parser.add_mutually_exclusive_group()
    ranks.add_argument("--cpu-ranks", type=_count, metavar="N", help="So many ranks without a GPU (default: 2)")
    ranks.add_argument("--gpus", metavar="LIST", help="Or a rank on each of these GPUs")
    ranks.add_argument("--gpu-count", type=_count, metavar="N", help="Or on so many idle GPUs")
    parser.add_argument(
        "--sizes", type=parse_sizes, default="4Ki,1Mi,25Mi", metavar="LIST", help="(default: %(default)s)"
    )
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="(default: %(default)s)")
    parser.add_argument("--rounds", type=_count, default=9, metavar="N", help="Timings of each (default: %(default)s)")
    parser.add_argument("-o", "--output", choices=["table", "json"], default="table", help="(default: %(default)s)")
    parser.add_argument("--plot", metavar="FILE", help="Also draw the ratios, as .svg, .png or .pdf")
    options = parser.parse_args()
    if not _is_installed("torch"):
        parser.error(f"{sys.executable} has no PyTorch; set PYTHON to one that has")
    if options.plot is not None:
        if Path(options.plot).suffix not in (".svg", ".png", ".pdf") or not Path(options.plot).parent.is_dir():
            parser.error(f'--plot: "{options.plot}" is not a .svg, .png or .pdf file in a folder that exists')
        if not _is_installed("matplotlib"):
            parser.error(f"--plot: {sys.executable} has no matplotlib; install it, or use -o json")
    return options


def _measure(options: argparse.Namespace) -> list[Timing]:
    ranks = options.cpu_ranks or 2
    if options.gpus is not None:
        flags, setting = ["--gpus", options.gpus], f"GPUs {options.gpus}"
    elif options.gpu_count is not None:
        flags, setting = ["--gpu-count", str(options.gpu_count)], f"{options.gpu_count} GPUs"
    else:
        flags, setting = ["--cpu-ranks", str(ranks)], "1 rank" if ranks == 1 else f"{ranks} ranks"
    plan = Plan(setting, [Case(size, options.dtype) for size in options.sizes], options.rounds)
    timings = launch.time_alone(["gradkeel", "run", *flags, "--", *launch.torch_ranks(plan)])
    mpirun = shutil.which("mpirun")
    if flags[0] == "--cpu-ranks" and options.dtype == "float32" and mpirun and _is_installed("mpi4py"):
        job = launch.open_mpi_job(mpirun, ranks, launch.mpi_ranks(sys.executable, plan))
        try:
            timings += launch.time_alone(job.command, job.variables)
        except BenchError as error:
            print(f"gradkeel bench: warning: Open MPI is left out, since {error}", file=sys.stderr)
    return timings


def main() -> int:
    options = _parse()
    try:
        comparisons = results.compare(_measure(options), {})
    except BenchError as error:
        print(f"gradkeel bench: {error}", file=sys.stderr)
        return error.code
    except KeyboardInterrupt:
        return 130
    machine = launch.describe_machine()
    report = results.as_json(comparisons, machine)
    print(report if options.output == "json" else f"{machine}\n\n{results.as_table(comparisons)}")
    if options.plot is not None:
        from .plot import draw

        draw(report, options.plot)
    return 0


if __name__ == "__main__":
    sys.exit(main())
