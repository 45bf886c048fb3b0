"""Runs Drawbar, PyTorch and DeepSpeed in turn on the same work, and prints the results as Markdown.

Leave the machine otherwise idle. docs/performance.md has the method.
"""

import argparse
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median
from types import ModuleType

import llama
import parts
import steps
from runs import PEERS, RANKS, WORKLOADS, describe_machine, fastest_type, print_progress, print_table, use_wheel

MODELS = (*WORKLOADS, *llama.MODELS)


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/dev bench", description=__doc__)
    parser.add_argument("peers", nargs="?", type=Path, help="a folder to use instead of tools/bench/peers; comes first")
    parser.add_argument("--no-peers", action="store_true", help="time only Drawbar and the machine; needs no PyTorch")
    parser.add_argument("--models", nargs="+", choices=MODELS, help="by default, all")
    parser.add_argument("--only", choices=["steps", "parts"], help="time only the models' steps, or only the parts")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    parser.add_argument("--wheel", type=Path, help="train transformers' models with this wheel, not with the checkout")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="also draw the step times into this .svg or .png file")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if args.no_peers and (args.peers or args.plot):
        parser.error("--no-peers goes with neither a folder of peers nor --plot")
    if args.only == "parts" and (args.models or args.plot):
        parser.error("--only parts goes with neither --models nor --plot")
    if args.no_peers and set(args.models or ()) & set(llama.MODELS):
        parser.error("transformers' models need PyTorch, so they do not go with --no-peers")
    args.models = args.models or list(WORKLOADS if args.no_peers else MODELS)
    if args.plot and not (args.plot.parent.is_dir() and args.plot.suffix in (".svg", ".png")):
        parser.error("--plot needs a .svg or .png file in a folder that exists")
    if not args.no_peers:
        args.peers = (args.peers or PEERS).resolve()
        names = ["step_time.py", "layers.py", "optimizer_time.py"]
        if set(args.models) & set(llama.MODELS):
            names.append("llama_step.py")
        for script in (args.peers / name for name in names):
            if not script.is_file():
                parser.error(f"{script} is missing; name no folder to use the peers in tools/bench/peers")
    return args


def measure_family(
    family: ModuleType, models: list[str], precision: str, args: argparse.Namespace, limits: dict[str, float]
) -> list[steps.StepResults]:
    """Measures the models and prints their tables. Memory, and so DeepSpeed's ZeRO-3, is only for the largest."""
    if not models:
        return []
    largest = llama.WITH_MEMORY if family is llama else max(models, key=MODELS.index)

    def report(results: list[steps.StepResults]) -> None:
        family.report(results, limits)
        for result in results:
            if result.model == largest:
                steps.report_memory(result)

    results = []
    for model in models:
        options = model == largest, not args.no_compile, args.fastest != "bf16"
        plan = steps.Plan(model, precision, args.peers, args.repeats, *options)
        results.append(family.measure(plan))
        # A run that is cut short thus still leaves the tables of the models that it has finished.
        if len(models) > 1:
            with redirect_stdout(sys.stderr):
                report(results[-1:])
    report(results)
    return results


def report_scaling(models: list[str], precision: str) -> None:
    print_progress("timing steps at ten times the batch")
    scaled = [model for model in models if model in (*WORKLOADS, *llama.WITH_TEN_BATCHES)]
    if rows := [(llama if model in llama.MODELS else steps).scaling_row(model, precision) for model in scaled]:
        print_table([f"A step in {precision}", "At its batch", "At ten times that"], rows)


def main() -> None:
    args = read_arguments()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:RANKS])
    for name in "OMP_NUM_THREADS", "LD_PRELOAD":
        os.environ.pop(name, None)
    if args.wheel:
        use_wheel(args.wheel)
    fastest = args.fastest = fastest_type()
    bf16 = "with" if fastest == "bf16" else "without"
    runs = "from one run" if args.repeats == 1 else f"the median and range of {args.repeats} runs"
    print(f"On {describe_machine()}, {bf16} fast bf16. Figures are {runs}.\n", flush=True)

    if args.only == "steps":
        limits = parts.measure_limits(fastest, with_bandwidth=any(model in WORKLOADS for model in args.models))
    else:
        part_results = parts.measure(fastest, args.peers, args.repeats)
        limits = {name: median(values) for name, values in part_results.items()}
    if args.only == "parts":
        parts.report(part_results)
        return

    step_results: list[list[steps.StepResults]] = []
    for precision in dict.fromkeys([fastest, "fp32"]):
        llamas = measure_family(
            llama, [model for model in args.models if model in llama.MODELS], precision, args, limits
        )
        gpts = measure_family(steps, [model for model in args.models if model in WORKLOADS], precision, args, limits)
        step_results.append(llamas or gpts)
    report_scaling(args.models, fastest)
    if not args.only:
        parts.report(part_results)
        steps.report_growth(fastest)
    if args.plot:
        import plot

        plot.draw(step_results, args.plot)


if __name__ == "__main__":
    main()
