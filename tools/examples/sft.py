"""Fine-tunes a chat model with TRL's SFTTrainer. After a stop, the same command goes on from the last checkpoint.

    deepspeed --num_gpus 2 sft.py --deepspeed zero3.json --data chat.jsonl --output_dir tuned

It takes all of SFTConfig's options, such as --max_steps, --save_steps and --bf16 false.
"""

from dataclasses import dataclass, field
from pathlib import Path

from datasets import load_dataset
from trl import SFTConfig, SFTTrainer, TrlParser


@dataclass
class Inputs:
    data: str = field(metadata={"help": 'A file of JSON lines, each with "messages"'})
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    parser = TrlParser((Inputs, SFTConfig))  # type: ignore[arg-type]
    parser.set_defaults(gradient_checkpointing=True, per_device_train_batch_size=2, logging_steps=1, save_steps=10)
    inputs, config = parser.parse_args_and_config()
    dialogues = load_dataset("json", data_files=inputs.data, split="train")

    trainer = SFTTrainer(inputs.model, config, train_dataset=dialogues)
    # The trainer writes this file last, so a checkpoint that a stop has cut short lacks it.
    saved = [file.parent for file in Path(config.output_dir).glob("checkpoint-*/trainer_state.json")]
    trainer.train(str(max(saved, key=lambda folder: int(folder.name.split("-")[1]))) if saved else None)
    trainer.save_model()


if __name__ == "__main__":
    main()
