"""Tells Trainer and TRL that the ranks of a sequence or tensor group have the same samples."""

import functools
import math
from typing import Any

from drawbar_mesh import first_of_group, on_a_mesh, ranks_with_same_batches, replaced, sizes, sizes_in


def _count_each_token_once(original: Any, trainer: Any, *args: Any) -> Any:
    before, result = trainer.state.num_input_tokens_seen, original(trainer, *args)
    added = trainer.state.num_input_tokens_seen - before
    trainer.state.num_input_tokens_seen = before + added // ranks_with_same_batches()
    return result


def adapt_trainer(module: Any) -> None:
    @on_a_mesh(module.Trainer, "get_tp_size")
    def count_ranks_with_same_batches(original: Any, self: Any) -> Any:
        return max(original(self), ranks_with_same_batches())

    # The workers' seeds and some samplers go by the rank.
    @on_a_mesh(module.Trainer, "_get_dataloader")
    def load_as_a_group(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        size, rank, ranks = ranks_with_same_batches(), self.args.process_index, self.args.world_size
        with replaced(type(self.args), process_index=rank // size, world_size=max(ranks // size, 1)):
            return original(self, *args, **kwargs)

    @on_a_mesh(module.Trainer, "_load_rng_state")
    def load_one_random_state(original: Any, self: Any, checkpoint: Any) -> None:
        with replaced(type(self.args), process_index=first_of_group(self.args.process_index)):
            original(self, checkpoint)

    # Trainer divides the count of labels by the group's size, even if it has not summed it over the ranks.
    @on_a_mesh(module.Trainer, "_get_num_items_in_batch")
    def count_labels(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.args.average_tokens_across_devices or not hasattr(self, "get_tp_size"):
            return original(self, *args, **kwargs)
        with replaced(self, get_tp_size=lambda: 1):
            return original(self, *args, **kwargs)

    on_a_mesh(module.Trainer, "_track_num_input_tokens")(_count_each_token_once)

    @on_a_mesh(module.Trainer, "floating_point_ops")
    def count_own_piece(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) // sizes()[1]


def adapt_sampling_trainer(module: Any) -> None:
    """TRL's trainers that generate give a group the same prompts and seed, but read its size only from Accelerate."""

    def get_size(self: Any) -> int:
        return int(max(vars(self).get("_tp_size", 1), ranks_with_same_batches()))

    def set_size(self: Any, size: int) -> None:
        vars(self)["_tp_size"] = size
        # The gathered rewards have a group's rows once for each rank. TRL checks the batch for that only in training.
        rows, completions = self.args.per_device_eval_batch_size, getattr(self, "num_generations_eval", 1)
        if get_size(self) > 1 and self.eval_dataset is not None and rows % completions:
            raise ValueError(
                f"per_device_eval_batch_size is {rows}, but a sequence or tensor group must make all completions of a "
                f"prompt; use a multiple of {completions}, or lower num_generations_eval"
            )

    def generate_and_count(original: Any, self: Any, *args: Any) -> Any:
        result = _count_each_token_once(original, self, *args)
        self._metrics["train" if self.model.training else "eval"]["num_tokens"] = [self.state.num_input_tokens_seen]
        return result

    for trainer in filter(None, map(vars(module).get, ("GRPOTrainer", "RLOOTrainer", "DistillationTrainer"))):
        trainer._tp_size = property(get_size, set_size)
        on_a_mesh(trainer, "_generate")(generate_and_count)


def adapt_training_arguments(module: Any) -> None:
    """TRL shares its `generation_batch_size` out over all ranks, and those of a group make the same completions."""

    @functools.wraps(complete := module.TrainingArguments.__post_init__)
    def count_completions_by_ranks(self: Any) -> None:
        complete(self)
        if getattr(self, "generation_batch_size", None) and self.deepspeed_plugin:
            self.generation_batch_size *= math.prod(sizes_in(self.deepspeed_plugin))

    module.TrainingArguments.__post_init__ = count_completions_by_ranks


def adapt_loading(module: Any) -> None:
    """transformers refuses to load at stage 3 under tensor parallelism. Here the model is still whole then."""
    without_config = replaced(module, deepspeed_config=lambda: None)
    if hasattr(module, "_apply_weight_conversions_to_state_dict"):
        module._load_state_dict_into_zero3_model = without_config(module._load_state_dict_into_zero3_model)
