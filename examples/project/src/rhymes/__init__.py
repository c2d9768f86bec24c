"""What train.py and evaluate.py share. It is installed editable, as a project's own code usually is."""

import datasets
import transformers

MODEL = "distilbert/distilgpt2"
LENGTH = 8


def tokenized_lines() -> datasets.Dataset:
    """The first caller prepares them in $HF_HOME, where the others find them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    def tokenize(row: dict[str, str]) -> dict[str, list[int]]:
        tokens = tokenizer(row["text"], truncation=True, max_length=LENGTH)["input_ids"]
        return {"input_ids": tokens, "labels": tokens}

    return datasets.Dataset.from_text("data/lines.txt").map(tokenize, remove_columns="text")
