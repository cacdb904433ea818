"""Make a tiny transformers model with random weights, and inputs for it, with no code of Modelkiln's."""

import numpy as np
import torch
import transformers

# The usual names of the settings that decide a model's size. A configuration gets those that it has.
_SMALL = {
    **dict.fromkeys(("hidden_size", "d_model", "dim", "n_embd", "embedding_size", "emb_dim", "projection_dim"), 16),
    **dict.fromkeys(("pooler_hidden_size", "input_embedding_size", "output_embedding_size", "proj_codevector_dim"), 16),
    **dict.fromkeys(("intermediate_size", "hidden_dim", "d_ff", "d_inner", "encoder_ffn_dim", "decoder_ffn_dim"), 24),
    **dict.fromkeys(("num_hidden_layers", "encoder_layers", "decoder_layers", "num_layers", "n_layer", "n_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "encoder_attention_heads", "decoder_attention_heads", "n_head"), 2),
    **dict.fromkeys(("n_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("head_dim", "d_kv", "d_head"), 8),
    "vocab_size": 60,
    "max_position_embeddings": 80,
    "n_positions": 80,
    "image_size": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "cls_token_id": 1,
    "sep_token_id": 2,
}


def tiny_config(kind, **settings):
    usual = kind().to_dict()
    small = {name: size for name, size in _SMALL.items() if name in usual and not isinstance(usual[name], list | tuple)}
    if isinstance(usual.get("patch_size"), int) and usual["patch_size"] > 8:
        small["patch_size"] = 8
    for name in ("text_config", "vision_config"):
        if name in kind.sub_configs:
            settings[name] = tiny_config(type(getattr(kind(), name)), **settings.get(name, {})).to_dict()
    return kind(**small | settings)


def tiny_model(name, **settings):
    """The library starts many weights at 0 or near it, which would hide faults, so all are drawn again."""
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return with_lively_weights(kind(tiny_config(kind.config_class, **settings)))


def with_lively_weights(model):
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1 and weight.numel():
                weight.normal_(0, 1.2 / weight[0].numel() ** 0.5)
            else:
                weight.add_(0.1 * torch.randn_like(weight))
    return model.eval()


def token_ids(rows, length, side="right", seed=0):
    """Ids with their mask. Each row is shorter than the one before, and ends in the id 2."""
    random = np.random.default_rng(seed)
    ids, mask = np.zeros((2, rows, length), np.int64)
    for row in range(rows):
        used = max(length * (rows - row) // rows, 1)
        place = slice(0, used) if side == "right" else slice(length - used, None)
        ids[row, place], mask[row, place] = [*random.integers(3, 50, used - 1), 2], 1
    return {"input_ids": ids, "attention_mask": mask}


def library_outputs(model, feed):
    """Each tensor that the model returns, under the library's name for it."""
    with torch.no_grad():
        results = model(**{name: torch.from_numpy(array) for name, array in feed.items()})
    outputs = {}
    for name, value in results.items():
        several = isinstance(value, list | tuple) and len(value) > 1
        for number, each in enumerate(value if isinstance(value, list | tuple) else [value]):
            if isinstance(each, torch.Tensor):
                outputs[f"{name}_{number}" if several else name] = each.numpy()
    return outputs
