"""Prints how it was started, as one line of JSON."""

import json
import os
import sys

names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_SIZE", "CROSS_RANK", "MASTER_PORT"
report = {"arguments": sys.argv[1:], "cores": len(os.sched_getaffinity(0))} | {name: os.environ[name] for name in names}
os.write(1, json.dumps(report).encode() + b"\n")
