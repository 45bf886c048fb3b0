"""A checkpoint of Drawbar's or DeepSpeed's, opened without an engine or ranks."""

from pathlib import Path
from typing import Any

from drawbar import _C
from drawbar._checkpoint import pickles
from drawbar._checkpoint.attachments import CLIENT_STATE, ENGINE_STATE, OPTIMIZER_STATE
from drawbar._checkpoint.deepspeed_checkpoint import DeepSpeedCheckpoint


class OpenedCheckpoint:
    def __init__(self, folder: Path) -> None:
        self.deepspeed = DeepSpeedCheckpoint(folder) if _C.is_checkpoint_of_deepspeed(folder) else None
        self.weights = _C.CheckpointWeights(self.deepspeed.native() if self.deepspeed else folder)

    def client_state(self) -> dict[str, Any]:
        return self.deepspeed.client_state() if self.deepspeed else self._attachment(CLIENT_STATE)

    def engine_state(self) -> dict[str, Any]:
        return self.deepspeed.engine_state() if self.deepspeed else self._attachment(ENGINE_STATE)

    def optimizer_state(self, parameter: str | None = None) -> dict[str, Any]:
        """Returns what an optimizer that runs in Python has saved, as a whole or for one parameter."""
        return self._attachment(f"{OPTIMIZER_STATE}.{parameter}" if parameter else OPTIMIZER_STATE)

    def _attachment(self, name: str) -> dict[str, Any]:
        return dict(pickles.load(packed)) if (packed := self.weights.attachment(name)) else {}
