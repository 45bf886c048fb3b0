"""A checkpoint's weights in fp32, without an engine or ranks."""

import argparse
import atexit
import functools
import json
import math
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from drawbar import _C
from drawbar._checkpoint import pickles
from drawbar._checkpoint.files import Folder, replace_file
from drawbar._checkpoint.opened import OpenedCheckpoint
from drawbar._engine.model import OUTSIDE_PREFIX
from drawbar._engine.registry import engine_of
from drawbar._errors import InputError
from drawbar._zero.gathered import GatheredParameters
from drawbar._zero.guard import is_sharded

# This script is written beside the checkpoints, where DeepSpeed's users look for it.
SCRIPT = '''#!/usr/bin/env python3
"""Writes the latest checkpoint as plain fp32 weights: python zero_to_fp32.py . OUTPUT_DIR"""
import drawbar

drawbar.as_deepspeed()
from deepspeed.utils.zero_to_fp32 import *

if __name__ == "__main__":
    main()
'''


def write_script(checkpoint_dir: Folder) -> Path | None:
    """Returns the script's path, unless it was there already."""
    if (script := Path(checkpoint_dir, "zero_to_fp32.py")).exists():
        return None
    replace_file(script, lambda file: file.write_text(SCRIPT))
    return script


class StoredTensor:
    """A tensor in a checkpoint, whose values `contiguous()` reads."""

    def __init__(self, weights: _C.CheckpointWeights, entry: _C.CheckpointEntry) -> None:
        self._weights, self._entry = weights, entry
        self.shape = torch.Size(entry.shape)
        self.dtype = torch.float32 if entry.type.is_floating_point and not entry.is_packed else entry.type

    def contiguous(self) -> Tensor:
        return self._weights.read(self._entry, self.dtype)


def _open(checkpoint_dir: Folder, tag: object) -> OpenedCheckpoint:
    options = _C.LoadOptions()
    options.tag = "" if tag is None else str(tag)
    if (folder := _C.find_checkpoint(os.fspath(checkpoint_dir), options)) is None:
        raise InputError(f"{checkpoint_dir}: it holds no checkpoint; name the folder that has the file `latest`")
    return OpenedCheckpoint(folder)


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: Folder, tag: object = None, exclude_frozen_parameters: bool = False, lazy_mode: bool = False
) -> dict[str, Any]:
    weights = _open(checkpoint_dir, tag).weights
    stored: dict[str, Any] = {}
    for entry in weights.entries():
        if not (exclude_frozen_parameters and entry.is_frozen) and not entry.names[0].startswith(OUTSIDE_PREFIX):
            stored |= dict.fromkeys(entry.names, StoredTensor(weights, entry))
    return stored if lazy_mode else to_torch_tensor(stored)


def to_torch_tensor(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Reads the stored tensors, and keeps tied ones tied."""
    values = {id(stored): stored.contiguous() for stored in dict.fromkeys(state_dict.values())}
    return {name: values[id(stored)] for name, stored in state_dict.items()}


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: Folder,
    output_dir: Folder,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: object = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Writes files that transformers can load, and holds one of them in memory at a time."""
    from huggingface_hub import split_state_dict_into_shards_factory

    stored = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag, exclude_frozen_parameters, lazy_mode=True)
    pattern = "model{suffix}.safetensors" if safe_serialization else "pytorch_model{suffix}.bin"
    split = split_state_dict_into_shards_factory(
        stored,
        get_storage_size=lambda one: math.prod(one.shape) * one.dtype.itemsize,
        get_storage_id=id,
        filename_pattern=pattern,
        max_shard_size=max_shard_size or 2**62,
    )
    Path(output_dir).mkdir(parents=True, exist_ok=True)
    for file, names in split.filename_to_tensors.items():
        part = {name: stored[name] for name in names}
        replace_file(Path(output_dir, file), functools.partial(_write, part, safe_serialization))
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        Path(output_dir, pattern.format(suffix="") + ".index.json").write_text(json.dumps(index, indent=2))


def _write(stored: dict[str, Any], as_safetensors: bool, file: Path) -> None:
    if not as_safetensors:
        return torch.save(to_torch_tensor(stored), file)
    from safetensors.torch import save_file

    save_file({name: one.contiguous() for name, one in stored.items()}, file, {"format": "pt"})


def load_state_dict_from_zero_checkpoint(model: nn.Module, checkpoint_dir: Folder, tag: object = None) -> nn.Module:
    with GatheredParameters(filter(is_sharded, model.parameters())):
        model.load_state_dict(get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag), strict=False)
    # An engine decides where its model is.
    return model if any(map(engine_of, model.parameters())) else model.cpu()


def get_model_state_file(checkpoint_dir: Folder, zero_stage: int) -> str:
    """Names a temporary file with the client state of a tag's folder, which Lightning's converter loads."""
    pickles.save(_open(checkpoint_dir, None).client_state(), Path(file := _temporary_file()))
    return file


def get_optim_files(checkpoint_dir: Folder) -> list[str]:
    """Names a temporary file with only the ZeRO stage. That is 0, since a checkpoint is the same at every stage."""
    torch.save({"optimizer_state_dict": {"zero_stage": 0}}, file := _temporary_file())
    return [file]


def _temporary_file() -> str:
    """Returns a new file's name. The file is removed when the process ends."""
    descriptor, file = tempfile.mkstemp(".pt")
    os.close(descriptor)
    atexit.register(Path(file).unlink, missing_ok=True)
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes a checkpoint as plain fp32 weights.")
    parser.add_argument("checkpoint_dir")
    parser.add_argument("output_dir")
    parser.add_argument("--max_shard_size", default="5GB")
    parser.add_argument("--safe_serialization", action="store_true")
    parser.add_argument("-t", "--tag")
    parser.add_argument("--exclude_frozen_parameters", action="store_true")
    try:
        convert_zero_checkpoint_to_fp32_state_dict(**vars(parser.parse_args()))
    except InputError as error:
        parser.exit(2, f"error: {error}\n")
