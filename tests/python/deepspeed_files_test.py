"""The commands on checkpoints that DeepSpeed has written, and its pickles under random damage."""

import contextlib
import random
import shutil
import zipfile

import pytest
import torch
from processes import HERE, PACKAGE, run, started
from safetensors.torch import load_file
from support import assert_close

import drawbar
from drawbar._checkpoint.opened import OpenedCheckpoint

FIXTURES = HERE.parent / "fixtures/deepspeed"
# No variable tells the command of any Python.
DRAWBAR = ["env", "-i", PACKAGE / "bin/drawbar"]


def test_the_commands_list_show_and_export_them(tmp_path):
    source = FIXTURES / "0.20.4/1-fp16"
    assert run([*DRAWBAR, "checkpoints", source])[0].splitlines()[1].split()[::2] == ["4", str(source / "global_step4")]
    shown = run([*DRAWBAR, "checkpoints", source, "--show"])[0]
    assert all(part in shown for part in ("skipped steps: 1", "loss scale: 512", "'epoch': 7", "[7,6]  frozen"))
    run([*DRAWBAR, "export", source, tmp_path / "universal", "--format=deepspeed"])
    run([*DRAWBAR, "export", tmp_path / "universal", tmp_path / "model"])
    weights, expected = load_file(tmp_path / "model/model.safetensors"), torch.load(source / "expected.pt")["state"]
    assert_close({name: weights[name] for name in expected}, {name: expected[name]["master"] for name in expected}, 0)
    assert weights["calls"].dtype == torch.long and weights["head.weight"].equal(weights["embedding.weight"])
    with started([*DRAWBAR, "export", source, tmp_path / "model", "--format=deepspeed"]) as refused:
        assert "is not an empty folder" in refused.communicate(timeout=100)[1] and refused.returncode == 2


@pytest.mark.parametrize("saved", ["0.16.0/2-moe", "0.20.4/3-bf16"])
def test_a_pickle_with_random_bytes_is_read_or_refused(saved, tmp_path):
    folder, chance, refused = shutil.copytree(FIXTURES / saved / "global_step3", tmp_path / "copy"), random.Random(0), 0
    for _ in range(150):
        file = chance.choice(sorted(folder.iterdir()))
        with zipfile.ZipFile(original := FIXTURES / saved / "global_step3" / file.name) as archive:
            entry = next(one for one in archive.infolist() if one.filename.endswith("data.pkl"))
            pickled = archive.read(entry)
        changed = bytearray(pickled)
        changed[chance.randrange(len(changed))] = chance.randrange(256)
        # The checksum is made to fit, so that the damage reaches the pickle's readers.
        checksums = (number.to_bytes(4, "little") for number in (entry.CRC, zipfile.crc32(changed)))
        file.write_bytes(original.read_bytes().replace(pickled, changed).replace(*checksums))
        refused += 1
        with contextlib.suppress(drawbar.InputError):
            opened = OpenedCheckpoint(folder)
            assert opened.weights.describe() and opened.engine_state()
            for entry in opened.weights.entries():
                opened.weights.read(entry, torch.float32)
            refused -= 1
        shutil.copy(original, file)
    assert 10 < refused < 140
