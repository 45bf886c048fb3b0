"""Writes what the jobs read: a small Llama with its tokenizer, chats, and DeepSpeed configs."""

import json
import random
from pathlib import Path

import tokenizers
import torch
import transformers as hf

from drawbar._zero.units import LARGE_TABLE

WIDTH = 128
WORDS = "the a engine pulls pushes every long short heavy train wagon over under bridge hill at night and then stops"
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# LLaMA-Factory finds its data through this.
DATASET_INFO = {
    "chats": {
        "file_name": "chats.json",
        "formatting": "sharegpt",
        "columns": {"messages": "messages"},
        "tags": {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"},
    }
}


def deepspeed_config() -> dict[str, object]:
    sizes = dict.fromkeys(
        ["reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"], "auto"
    )
    zero = {"stage": 3, "overlap_comm": True, "stage3_gather_16bit_weights_on_model_save": True, **sizes}
    return {
        **dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto"),
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "zero_optimization": zero,
    }


def write_model(folder: Path) -> None:
    core = tokenizers.ByteLevelBPETokenizer()
    texts = [WORDS, "system user assistant"]
    special = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
    core.train_from_iterator(texts, min_frequency=1, special_tokens=special, show_progress=False)
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(core.to_str()),
        pad_token=special[0],
        eos_token=special[2],
        chat_template=CHAT_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )
    tokenizer.save_pretrained(folder)
    config = hf.LlamaConfig(
        # The embedding and the head are just large enough to be ZeRO-3 units of their own.
        vocab_size=LARGE_TABLE // WIDTH,
        tie_word_embeddings=False,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    hf.logging.disable_progress_bar()
    hf.LlamaForCausalLM(config).save_pretrained(folder)


def write_inputs(folder: Path) -> None:
    write_model(folder / "base")
    draw = random.Random(0)

    def message(role: str) -> dict[str, str]:
        return {"role": role, "content": " ".join(draw.choices(WORDS.split(), k=draw.randint(1, 12)))}

    chats = [{"messages": [message("user"), message("assistant")]} for _ in range(64)]
    files = {"chats": chats, "dataset_info": DATASET_INFO, "zero3": deepspeed_config()}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
