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
            advice = "What to do" if self.fault.check == "setup" else "Likely cause"
            lines = [f"FAILED{where}: {self.fault.finding}.", f"{advice}: {self.fault.cause}."]
        else:
            differences = ", ".join(f"{check} {value:.1e}" for check, value in self.largest_differences.items())
            lines = [f"PASSED: {self.steps} steps on {self.ranks} ranks are those of plain PyTorch in one process."]
            lines += [f"Largest relative differences: {differences}."]
        return "\n".join([*lines, *(f"Not checked: {what}." for what in self.not_checked)])
