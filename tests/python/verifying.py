"""Runs a job in this process as `drawbar verify` would."""

import sys

import pytest
import torch

from drawbar._verify import engine as verified
from drawbar._verify.verdict import FILE_VARIABLE, STEPS_VARIABLE


class Ended(Exception):
    pass


def publish(verdict):
    """A real job would halt here."""
    if verdict.is_final:
        raise Ended(verdict)


def verdict_of(job):
    """The job makes its engine itself. All that such an engine patches is put back afterwards."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Ended) as ended:
        patch.setenv(FILE_VARIABLE, "")
        patch.setenv(STEPS_VARIABLE, "3")
        patch.setattr(verified, "publish", publish)
        patch.setattr(verified, "_engines", type(verified._engines)())
        patch.setattr(torch.autograd, "backward", torch.autograd.backward)
        for module, (name, *methods) in verified._SAVES_OF_CLIENTS.items():
            for method in methods if module in sys.modules else ():
                client = getattr(sys.modules[module], name)
                patch.setattr(client, method, getattr(client, method))
        job()
    return ended.value.args[0]
