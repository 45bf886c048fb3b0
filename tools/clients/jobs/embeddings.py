"""Teaches a model with sentence-transformers which answers belong to which questions."""

import json
from pathlib import Path

import datasets
import sentence_transformers as st
import transformers as hf
from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss

(args,) = hf.HfArgumentParser(st.SentenceTransformerTrainingArguments).parse_args_into_dataclasses()
model = st.SentenceTransformer("base")
chats = [[message["content"] for message in chat["messages"]] for chat in json.loads(Path("chats.json").read_text())]
pairs = [
    {"question": question, "answer": chats[index - shift][1], "score": 1.0 - shift}
    for index, (question, _) in enumerate(chats)
    for shift in (0, 1)
]
trainer = st.SentenceTransformerTrainer(
    model, args, datasets.Dataset.from_list(pairs), loss=CosineSimilarityLoss(model)
)
trainer.train()
trainer.save_model()
