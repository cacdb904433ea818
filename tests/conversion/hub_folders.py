"""Tiny Hugging Face folders, as their libraries save them."""

import json

import transformers

from tests.sweep_huggingface.tiny import tiny_model

WORDS = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz.,", "the", "kiln", "##s", "##ed"]
TEXTS = ["the kilns. a b c d e", "x y"]
LABELS = {0: "cold", 1: "warm", 2: "hot"}


def tokenizer():
    return transformers.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})


def bert_folder(folder, head="BertForSequenceClassification", saving=None, **settings):
    """Write a model of one layer with its tokenizer, and return the model."""
    model = tiny_model(head, **{"num_hidden_layers": 1, "id2label": LABELS} | settings)
    model.save_pretrained(folder, **saving or {})
    tokenizer().save_pretrained(folder)
    return model


def encoded(texts=TEXTS, **settings):
    return dict(tokenizer()(texts, padding=True, return_tensors="np", **settings))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
