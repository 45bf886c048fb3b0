"""What the adapters of Accelerate, Trainer and TRL know of the mesh.

These clients mostly take the number of processes for the number of different batches.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any


def sizes_in(plugin: Any) -> list[int]:
    keys = "tensor_parallel.autotp_size", "sequence_parallel_size"
    return [max(size, 1) if isinstance(size := plugin.get_value(key), int) else 1 for key in keys]


def sizes() -> tuple[int, int, int]:
    """Returns the tensor size, the sequence size of the config's key, and that of Accelerate's own `sp_size`."""
    state = sys.modules["accelerate.state"].AcceleratorState
    if state._shared_state.get("distributed_type") != "DEEPSPEED" or not (plugin := state().deepspeed_plugin):
        return 1, 1, 1
    tensor, sequence = sizes_in(plugin)
    own = getattr(state._shared_state.get("parallelism_config"), "sp_size", 1)
    return tensor, sequence if own == 1 else 1, own


def ranks_with_same_batches() -> int:
    # Under Accelerate's own `sp_size`, each rank loads other batches, which it then shares with its group.
    tensor, sequence, _ = sizes()
    return tensor * sequence


def first_of_group(rank: int) -> int:
    return rank - rank % ranks_with_same_batches()


def batches_in_a_step(ranks: int) -> int:
    tensor, sequence, own = sizes()
    return max(ranks // (tensor * sequence * own), 1)


@contextlib.contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    from unittest import mock

    with mock.patch.multiple(owner, **values):
        yield


def on_a_mesh(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Under a mesh, the decorated function runs in place of `owner`'s, and gets that as its first argument."""

    def install(replacement: Callable[..., Any]) -> None:
        # An older release may lack the function.
        if original := getattr(owner, name, None):

            @functools.wraps(original)
            def choose(*args: Any, **kwargs: Any) -> Any:
                return original(*args, **kwargs) if sizes() == (1, 1, 1) else replacement(original, *args, **kwargs)

            setattr(owner, name, choose)

    return install
