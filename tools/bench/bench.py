"""Runs Drawbar, PyTorch and DeepSpeed in turn on the same work, and prints the results as Markdown.

Leave the machine otherwise idle. docs/performance.md has the method.
"""

import argparse
import os
from pathlib import Path
from statistics import median
from types import ModuleType

import llama
import parts
import steps
from runs import PEERS, RANKS, WORKLOADS, describe_machine, fastest_type, print_progress, print_table


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/dev bench", description=__doc__)
    parser.add_argument("peers", nargs="?", type=Path, help="a folder to use instead of tools/bench/peers; comes first")
    parser.add_argument("--no-peers", action="store_true", help="time only Drawbar and the machine; needs no PyTorch")
    parser.add_argument("--models", nargs="+", choices=[*WORKLOADS, *llama.MODELS], help="by default, all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="also draw the step times into this .svg or .png file")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if args.no_peers and (args.peers or args.plot):
        parser.error("--no-peers goes with neither a folder of peers nor --plot")
    if args.no_peers and set(args.models or ()) & set(llama.MODELS):
        parser.error("the Llamas need PyTorch, so they do not go with --no-peers")
    args.models = args.models or [*WORKLOADS, *(() if args.no_peers else llama.MODELS)]
    if args.plot and not (args.plot.parent.is_dir() and args.plot.suffix in (".svg", ".png")):
        parser.error("--plot needs a .svg or .png file in a folder that exists")
    if not args.no_peers:
        args.peers = (args.peers or PEERS).resolve()
        names = ["step_time.py", "layers.py", *(["llama_step.py"] if set(args.models) & set(llama.MODELS) else [])]
        for script in *(args.peers / name for name in names), parts.optimizer_script(args.peers):
            if not script.is_file():
                parser.error(f"{script} is missing; name no folder to use the peers in tools/bench/peers")
    return args


def measure_family(
    family: ModuleType, models: list[str], precision: str, args: argparse.Namespace, limits: dict[str, float]
) -> list[steps.StepResults]:
    """Prints the family's tables. That of memory is of its largest model, so only that needs DeepSpeed's ZeRO-3."""
    if not models:
        return []
    largest = max(models, key=lambda model: (llama.LORA not in model, models.index(model)))
    results = [family.measure(model, precision, args.peers, args.repeats, model == largest) for model in models]
    family.report(results, limits)
    steps.report_memory(results[models.index(largest)])
    return results


def main() -> None:
    args = read_arguments()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:RANKS])
    os.environ.pop("OMP_NUM_THREADS", None)
    fastest = fastest_type()
    bf16 = "with" if fastest == "bf16" else "without"
    runs = "from one run" if args.repeats == 1 else f"the median and range of {args.repeats} runs"
    print(f"On {describe_machine()}, {bf16} fast bf16. Figures are {runs}.\n", flush=True)

    part_results = parts.measure(fastest, args.peers, args.repeats)
    limits = {name: median(values) for name, values in part_results.items()}

    step_results: list[list[steps.StepResults]] = []
    for precision in dict.fromkeys([fastest, "fp32"]):
        llamas = measure_family(
            llama, [model for model in args.models if model in llama.MODELS], precision, args, limits
        )
        gpts = measure_family(steps, [model for model in args.models if model in WORKLOADS], precision, args, limits)
        step_results.append(llamas or gpts)
    parts.report(part_results)
    print_progress("timing steps at ten times the batch")
    rows = [(llama if model in llama.MODELS else steps).scaling_row(model, fastest) for model in args.models]
    print_table([f"A step in {fastest}", "At its batch", "At ten times that"], rows)
    steps.report_growth(fastest)
    if args.plot:
        import plot

        plot.draw(step_results, args.plot)


if __name__ == "__main__":
    main()
