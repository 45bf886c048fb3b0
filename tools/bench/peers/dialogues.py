"""Random dialogues, each a prompt and an answer, with a loss on the answer alone; and random pairs of sentences."""

import random

import torch

GLOBAL_BATCH = 8
IGNORED = -100
# The lengths of prompts and answers are log-normal, as those of real messages roughly are.
MEDIAN_PROMPT, MEDIAN_ANSWER, SPREAD, LONGEST_MESSAGE = 50, 42, 1.0, 160
MEDIAN_SENTENCE, SENTENCE_SPREAD, LONGEST_SENTENCE = 24, 0.5, 64


def dialogue(number: int, vocabulary: int) -> dict[str, list[int]]:
    generator = random.Random(number)
    lengths = [round(median * generator.lognormvariate(0, SPREAD)) for median in (MEDIAN_PROMPT, MEDIAN_ANSWER)]
    prompt, answer = (generator.choices(range(vocabulary), k=min(length + 1, LONGEST_MESSAGE)) for length in lengths)
    return {"input_ids": prompt + answer, "labels": [IGNORED] * len(prompt) + answer}


def padded(vocabulary: int, first: int, count: int) -> dict[str, torch.Tensor]:
    """Returns a batch with one dialogue in each row, padded on the right to the longest."""
    rows = [dialogue(number, vocabulary) for number in range(first, first + count)]
    width = max(len(row["labels"]) for row in rows)
    for row in rows:
        row["attention_mask"] = [1] * len(row["labels"])
    return {
        name: torch.tensor([row[name] + [filler] * (width - len(row[name])) for row in rows])
        for name, filler in (("input_ids", 0), ("labels", IGNORED), ("attention_mask", 0))
    }


def packed(vocabulary: int, first: int, count: int) -> dict[str, torch.Tensor]:
    """Returns the same dialogues packed into one row. transformers tells them apart by their position ids."""
    batch = padded(vocabulary, first, count)
    mask = batch.pop("attention_mask")
    batch["position_ids"] = mask.cumsum(1) - 1
    return {name: values[mask.bool()].unsqueeze(0) for name, values in batch.items()}


def pairs(vocabulary: int, first: int, count: int) -> dict[str, torch.Tensor]:
    """Returns a batch with two sentences in each row, padded on the right to the longest, and a class for each row."""
    generators = [random.Random(number) for number in range(first, first + count)]
    drawn = torch.tensor([[one.lognormvariate(0, SENTENCE_SPREAD) for _ in range(2)] for one in generators])
    ends = (MEDIAN_SENTENCE * drawn).ceil().clamp(max=LONGEST_SENTENCE).cumsum(1)
    positions = torch.arange(int(ends.max()))
    mask = (positions < ends[:, 1:]).long()
    tokens = torch.tensor([one.choices(range(1, vocabulary), k=len(positions)) for one in generators])
    return {
        "input_ids": tokens * mask,
        "token_type_ids": (positions >= ends[:, :1]) * mask,
        "attention_mask": mask,
        "labels": tokens[:, 0] % 2,
    }


def shares(batches: list[dict[str, torch.Tensor]]) -> dict[str, float]:
    """Returns the fractions of the batches' positions that are padding, and that have a label."""
    mask, labels = (torch.cat([batch[name].flatten() for batch in batches]) for name in ("attention_mask", "labels"))
    counts = {"padding": (mask == 0).sum(), "labelled": (labels != IGNORED).sum()}
    return {name: round(count.item() / len(mask), 2) for name, count in counts.items()}
