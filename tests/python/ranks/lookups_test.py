"""In 16 bits, the gradient of a row that is looked up many times is summed in fp32, in any backward."""

import pytest
import torch
import torch.nn.functional as F
from support import seeded, start
from torch import nn

ROWS = seeded(lambda: torch.cat([torch.randint(3, (2997,)) * 4, torch.tensor([1, 1, 9])])[torch.randperm(3000)])
COLUMNS = seeded(lambda: torch.randint(-2, 2, (3000,)), 1)
OFFSETS = torch.arange(0, 3000, 4)


def bag(table, **options):
    return F.embedding_bag(ROWS, table.flatten(1), OFFSETS, **options)


LOOKUPS = {
    "embedding": lambda table: F.embedding(ROWS.view(30, 100), table.flatten(1), padding_idx=4),
    "sparse embedding": lambda table: F.embedding(ROWS.int(), table, sparse=True),
    "sums": lambda table: bag(table, mode="sum", padding_idx=4),
    "weighted sums": lambda table: bag(table, mode="sum", per_sample_weights=COLUMNS.abs().to(table.dtype)),
    "means": lambda table: bag(table, mode="mean"),
    "maxima": lambda table: bag(table, mode="max"),
    "sparse sums": lambda table: bag(table, mode="sum", sparse=True),
    "index_select": lambda table: table.index_select(0, ROWS),
    "index_select of columns": lambda table: table.index_select(-1, COLUMNS.abs()),
    "gather": lambda table: table.gather(0, ROWS.view(-1, 1, 1).expand(-1, 2, 2)),
    "take": lambda table: table.take(COLUMNS),
    "rows": lambda table: table[ROWS.view(30, 100)],
    "columns": lambda table: table[:, COLUMNS],
    "two indices": lambda table: table[ROWS, COLUMNS],
    "two indices apart": lambda table: table[ROWS, :, COLUMNS],
    "a mask beside an index": lambda table: table[ROWS[:, None], torch.tensor([True, False, True, False])],
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("way", LOOKUPS)
def test_a_frequent_row_gets_its_whole_gradient_rounded_once(way, dtype):
    def gradient_in(own_type):
        shape = (10, 12) if way.startswith("sparse") else (10, 4, 3)
        table = seeded(lambda: torch.randperm(120)).view(shape).to(own_type).requires_grad_()
        result = LOOKUPS[way](table)
        # The terms are small integers, whose sums are exact in fp32.
        terms = seeded(lambda: torch.randint(1, 8, result.shape)).to(own_type)
        return torch.autograd.grad(result, table, terms)[0].to_dense()

    engine = start(nn.Linear(1, 1).to(dtype), 0)
    assert gradient_in(dtype).equal(gradient_in(torch.float32).to(dtype))
    del engine


def test_lookups_can_still_be_traced_and_differentiated_twice():
    engine = start(nn.Linear(1, 1).bfloat16(), 0)
    table = torch.ones(10, 2, dtype=torch.bfloat16, requires_grad=True)
    counts = ROWS.bincount().bfloat16()[:, None].expand(10, 2)

    def loss(table):
        return F.embedding(ROWS, table).float().square().sum() / 2

    (first,) = torch.autograd.grad(loss(table), table, create_graph=True)
    assert torch.autograd.grad(first.sum(), table)[0].equal(counts)
    assert torch.vmap(torch.func.grad(loss))(table.detach()[None])[0].equal(counts)
    assert torch.autograd.grad(torch.compile(loss, backend="aot_eager")(table), table)[0].equal(counts)
    del engine
