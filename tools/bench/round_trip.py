"""Checks that a Trainer run can begin in DeepSpeed on 2 ranks, go on in Drawbar on 3, and end in DeepSpeed.

Its losses must be those of an unbroken run in DeepSpeed. It needs DeepSpeed and transformers.
"""

import json
import tempfile
from pathlib import Path

from runs import DRAWBAR, PEERS, output_of, run_peer

TOLERANCE = 1e-4


def losses_of(out: Path, ranks: int, stage: int, stop: int, *resume: Path, on_drawbar: bool = False) -> list[float]:
    arguments = list(map(str, (out, ranks, stage, stop, *resume)))
    output = run_peer(PEERS / "trainer_leg.py", arguments, ranks, on_drawbar=on_drawbar)
    return list(json.loads(output.rpartition("RESULT ")[2].splitlines()[0]))


def main() -> None:
    for stage in 1, 2, 3:
        with tempfile.TemporaryDirectory() as scratch:
            first, middle, exported, last = (Path(scratch, name) for name in ("first", "middle", "exported", "last"))
            unbroken = losses_of(first, 2, stage, 12)
            losses_of(middle, 3, stage, 8, first / "checkpoint-4", on_drawbar=True)
            output_of([str(DRAWBAR), "export", str(middle), str(exported), "--format=deepspeed"])
            moved = losses_of(last, 2, 1, 12, exported)
        difference = max(abs(one - other) for one, other in zip(moved, unbroken, strict=True))
        print(f"From ZeRO-{stage}, the {len(moved)} losses differ by at most {difference:.1e}.", flush=True)
        if difference > TOLERANCE:
            raise SystemExit(f"that is more than {TOLERANCE}")


if __name__ == "__main__":
    main()
