"""The command `deepspeed`. `drawbar launch` starts the ranks of one host, and torchrun those of several."""

import argparse
import json
import os
import re
import shlex
import sys
import time
from pathlib import Path

from drawbar._deepspeed.accelerator import get_accelerator
from drawbar._deepspeed.hostfile import MOST_SLOTS, Hosts, read_hostfile, select
from drawbar._errors import InputError

DEFAULT_HOSTFILE = Path("/job/hostfile")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("deepspeed", description="Drawbar's stand-in for DeepSpeed's launcher.")
    add = parser.add_argument
    add("-H", "--hostfile", type=Path, help="Lines of `NAME slots=N`; without one, this host")
    limits = parser.add_mutually_exclusive_group()
    limits.add_argument("-i", "--include", default="", help="Only these, as HOST[:0,1][@HOST...]")
    limits.add_argument("-e", "--exclude", default="", help="All but these")
    add("--num_nodes", type=int, default=-1, help="Use the first hosts only")
    add("--num_gpus", "--num_accelerators", type=int, default=-1, help="Ranks on each host")
    add("--master_addr", help="Where the ranks meet; the first host by default")
    add("--master_port", type=int, help="Its port; on one host any free one by default, and else 29500")
    add("--no_ssh", action="store_true", help="This command is run on each host")
    add("--node_rank", type=int, default=-1, help="With --no_ssh: this host's number")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--module", action="store_true", help="The script is a module's name")
    kinds.add_argument("--no_python", action="store_true", help="The script is a program")
    add("--no_local_rank", action="store_true", help="Do not pass --local_rank to the script")
    add("--enable_each_rank_log", metavar="DIR", help="Send each rank's output to a file in this folder")
    add("--bind_cores_to_rank", action="store_true", help="Give each rank its own share of the cores")
    add("--bind_core_list", help="The cores to share out, such as 0-3,8")
    # These flags mean nothing without ssh, or ask for DeepSpeed's own messages.
    for flag in "--launcher", "--launcher_args", "--ssh_port", "--venv_script", "--log_level":
        add(flag, help=argparse.SUPPRESS)
    for flags in ["--no_ssh_check"], ["--force_multi"], ["-q", "--quiet"]:
        add(*flags, action="store_true", help=argparse.SUPPRESS)
    for flag in "--autotuning", "--min_elastic_nodes", "--max_elastic_nodes":
        add(flag, action="append", dest="lacking", type=f"{flag} {{}}".format, help=argparse.SUPPRESS)
    for flag in "--elastic_training", "--save_pid":
        add(flag, action="append_const", dest="lacking", const=flag, help=argparse.SUPPRESS)
    add("user_script")
    add("user_args", nargs=argparse.REMAINDER)
    return parser


def hosts_for(args: argparse.Namespace) -> Hosts:
    has_gpus = get_accelerator().device_name() != "cpu"
    if args.hostfile or DEFAULT_HOSTFILE.is_file():
        hosts = read_hostfile(args.hostfile or DEFAULT_HOSTFILE)
    else:
        # On a CPU, a slot is only a process.
        count = MOST_SLOTS if ":" in args.include and not has_gpus else get_accelerator().device_count()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "") if has_gpus else ""
        slots = [int(slot) for slot in visible.split(",")] if re.fullmatch(r"\d+(,\d+)*", visible) else range(count)
        names = ["localhost"] if args.num_nodes <= 1 else [f"host {number}" for number in range(args.num_nodes)]
        hosts = {name: list(slots) for name in names}
    if args.include or args.exclude:
        if args.num_nodes > 0 or args.num_gpus > 0:
            raise InputError("give --include or --exclude, or else --num_nodes and --num_gpus")
        hosts = select(hosts, args.include, args.exclude)
    if args.num_nodes > len(hosts):
        raise InputError(f"--num_nodes is {args.num_nodes}, but the hostfile has {len(hosts)}; add the others")
    return dict(list(hosts.items())[: args.num_nodes if args.num_nodes > 0 else None])


def cores_for(args: argparse.Namespace) -> list[int]:
    usable = sorted(os.sched_getaffinity(0)) if args.bind_cores_to_rank else []
    if not usable or not args.bind_core_list:
        return usable
    ranges = [re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", part) for part in args.bind_core_list.split(",")]
    cores = [core for one in ranges if one for core in range(int(one[1]), int(one[2] or one[1]) + 1)]
    if not all(ranges) or not cores or not set(cores) <= set(usable):
        raise InputError(f"--bind_core_list must name some of the cores {usable}, as in 0-3,8")
    return cores


def command_for(args: argparse.Namespace) -> list[str]:
    """Returns the command that starts the ranks, and sets the environment variables that it needs."""
    hosts = hosts_for(args)
    node = args.node_rank if len(hosts) > 1 else 0
    is_placed = args.no_ssh and 0 <= node < len(hosts)
    slots = list(hosts.values())[node if is_placed else 0]
    ranks = args.num_gpus if args.num_gpus > 0 else len(slots)
    meeting = ["--master-addr", args.master_addr or next(iter(hosts)), "--master-port", str(args.master_port or 29500)]
    torchrun = ["--nnodes", str(len(hosts)), "--nproc-per-node", str(ranks), *meeting, "--node-rank"]
    if args.lacking or (len(hosts) > 1 and not is_placed):
        line = shlex.join(["drawbar", "as-deepspeed", "torchrun", *torchrun, "N", args.user_script, *args.user_args])
        why = f"has no {args.lacking[0]}" if args.lacking else "starts no other hosts; add --no_ssh and --node_rank N"
        raise InputError(f"Drawbar's launcher {why}, or run this on each host N: {line}")
    if len(hosts) > 1 and not args.master_addr and not args.hostfile and not DEFAULT_HOSTFILE.is_file():
        raise InputError("the hosts do not know where to meet; give --master_addr or --hostfile")

    environment = {"LOCAL_SIZE": str(ranks), "CROSS_RANK": str(node), "CROSS_SIZE": str(len(hosts))}
    if args.master_port:
        environment["MASTER_PORT"] = str(args.master_port)
    if get_accelerator().device_name() != "cpu":
        # The variable may name GPUs by their UUIDs. Only a selection overrides it.
        visible = "" if args.include or args.exclude else os.environ.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(
            (visible.split(",") if visible else list(map(str, slots)))[:ranks]
        )
    log = None
    if args.enable_each_rank_log not in (None, "None"):
        Path(args.enable_each_rank_log).mkdir(parents=True, exist_ok=True)
        log = str(Path(args.enable_each_rank_log, time.strftime("%Y%m%d%H%M%S")))
    python = [] if args.no_python else [sys.executable, "-u", *["-m"] * args.module]
    # The job travels in a variable, since torchrun would expand the dollar signs of arguments.
    os.environ["DRAWBAR_RANK_COMMAND"] = json.dumps(
        {
            "program": [*python, args.user_script],
            "passes_rank": not args.no_local_rank,
            "arguments": args.user_args,
            "environment": environment,
            "cores": cores_for(args),
            "log": log,
        }
    )
    folder = Path(__file__).parent
    rank = [sys.executable, "-I", "-S", str(folder / "rank.py")]
    if len(hosts) == 1:
        return [str(folder.parent / "bin/drawbar"), "launch", "--ranks", str(ranks), "--", *rank]
    return [sys.executable, "-m", "torch.distributed.run", *torchrun, str(node), "--no-python", *rank]


def main(words: list[str] | None = None) -> None:
    parser = make_parser()
    try:
        command = command_for(parser.parse_args(words))
    except (InputError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    os.execv(command[0], command)
