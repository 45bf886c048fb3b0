"""What a verification has found. The ranks write it to a file, and the command prints it."""

import dataclasses
import json
from dataclasses import dataclass, field

# The command tells the job's ranks through these variables.
FILE_VARIABLE = "DRAWBAR_VERIFY_FILE"
STEPS_VARIABLE = "DRAWBAR_VERIFY_STEPS"


@dataclass
class Fault:
    check: str  # output, gradient, norm, update, copies, samples, or setup if nothing could be compared
    finding: str
    cause: str
    tensor: str = ""
    step: int = 0


class FaultFound(Exception):
    def __init__(self, check: str, finding: str, cause: str, tensor: str = "") -> None:
        super().__init__(finding)
        self.fault = Fault(check, finding, cause, tensor)


@dataclass
class Verdict:
    steps: int = 0  # the updates that have been checked
    ranks: int = 0
    largest_differences: dict[str, float] = field(default_factory=dict)  # by check, relative to the tensor's norm
    not_checked: list[str] = field(default_factory=list)
    inexact_gradients: list[str] = field(default_factory=list)  # where rounding would hide an error of 10%
    fault: Fault | None = None
    is_final: bool = False

    @property
    def holds(self) -> bool:
        return self.fault is None and self.steps > 0

    def note_difference(self, check: str, difference: float) -> None:
        self.largest_differences[check] = max(difference, self.largest_differences.get(check, 0.0))

    def leave_out(self, what: str) -> None:
        if what not in self.not_checked:
            self.not_checked.append(what)

    def to_json(self) -> str:
        return json.dumps({"holds": self.holds, **dataclasses.asdict(self)}, indent=2)

    @staticmethod
    def from_json(text: str) -> "Verdict":
        fields = json.loads(text)
        del fields["holds"]
        return Verdict(**fields | {"fault": fields["fault"] and Fault(**fields["fault"])})

    def __str__(self) -> str:
        if self.fault:
            where = f" in step {self.fault.step}" if self.fault.step else ""
            is_setup = self.fault.check == "setup"
            label, advice = ("NOT CHECKED", "What to do") if is_setup else ("FAILED", "Likely cause")
            lines = [f"{label}{where}: {self.fault.finding}.", f"{advice}: {self.fault.cause}."]
        else:
            differences = ", ".join(f"{check} {value:.1e}" for check, value in self.largest_differences.items())
            steps, ranks = (f"{n} {what}{'s' * (n != 1)}" for n, what in ((self.steps, "step"), (self.ranks, "rank")))
            lines = [f"PASSED: over {steps} on {ranks}, the job equals plain PyTorch in one process."]
            lines += [f"Largest relative differences: {differences}."]
        if self.inexact_gradients and not self.fault:
            lines += [
                f"Checked only roughly: {len(self.inexact_gradients)} of the gradients, where rounding would hide an "
                "error of 10%. For a sharp check, verify the job in fp32."
            ]
        return "\n".join([*lines, *(f"Not checked: {what}." for what in self.not_checked)])
