"""Fine-tunes a language model on chats with TRL, whole or with --use_peft."""

import datasets
import transformers as hf
import trl

args, model_args = trl.TrlParser((trl.SFTConfig, trl.ModelConfig)).parse_args_and_config()  # type: ignore[arg-type]
model = hf.AutoModelForCausalLM.from_pretrained("base")
chats = datasets.load_dataset("json", data_files="chats.json", split="train")
hf.set_seed(args.seed)
trainer = trl.SFTTrainer(model, args, train_dataset=chats, peft_config=trl.get_peft_config(model_args))
trainer.train()
trainer.save_model()
