"""Fine-tunes a language model on texts of different lengths with transformers' Trainer."""

import json
from pathlib import Path

import transformers as hf

(args,) = hf.HfArgumentParser(hf.TrainingArguments).parse_args_into_dataclasses()  # type: ignore[arg-type]
tokenizer = hf.AutoTokenizer.from_pretrained("base")
model = hf.AutoModelForCausalLM.from_pretrained("base")
chats = json.loads(Path("chats.json").read_text())
samples = [tokenizer(tokenizer.apply_chat_template(chat["messages"], tokenize=False)) for chat in chats]
collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
trainer = hf.Trainer(model, args, data_collator=collator, train_dataset=samples)
trainer.train()
trainer.save_model()
