"""Small random models, saved by transformers."""

import copy
import json

import tokenizers
import torch
import transformers
from tokenizers import decoders, pre_tokenizers

SPECIAL_TOKENS = ["<|start|>", "<|end|>"]
CONTEXT = 1200
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.5,
    "logits_scaling": 4.0,
}
EXPERTS = {"kind": "granitemoe", "num_local_experts": 5, "num_experts_per_tok": 2, **GRANITE}
_WINDOW = {"sliding_window": 70}
_QWEN = {"use_sliding_window": True, "max_window_layers": 1, **_WINDOW}
_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 9, "final_logit_softcapping": 3.0, **_WINDOW}
_TWO_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
_FAMILIES = {
    "llama": {},
    "mistral": _WINDOW,
    "mixtral": {"num_local_experts": 4, **_WINDOW},
    "qwen2": _QWEN,
    "qwen3": {"head_dim": 20, "attention_bias": True, **_QWEN},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [0]},
    "gemma2": {"attn_logit_softcapping": 2.0, **_GEMMA},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"], "rope_parameters": _TWO_ROPES, **_GEMMA},
    "granite": GRANITE,
    "granitemoe": EXPERTS,
}
FAMILIES = {kind: {"kind": kind, **changes} for kind, changes in _FAMILIES.items()}
WHOLE_BLOCKS = {"hidden_size": 96, "intermediate_size": 64}  # which blocks of 32 divide
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def _byte_tokenizer():
    vocabulary = {text: n for n, text in enumerate(SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    start, end = SPECIAL_TOKENS
    return transformers.TokenizersBackend(tokenizer_object=core, bos_token=start, eos_token=end, chat_template=TEMPLATE)


def save_tiny_model(folder, dtype=torch.float32, max_shard_size="1GB", kind="llama", original_format=True, **changes):
    sizes = {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 6, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 2, "vocab_size": 258, "max_position_embeddings": CONTEXT}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=1, **copy.deepcopy(sizes | changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():  # norms and biases too, which start as ones and zeros
        torch.nn.init.normal_(parameter, 1 if "norm" in name else 0, 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size, save_original_format=original_format)
    _byte_tokenizer().save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def their_logits(model, token_ids, dtype=torch.float32):
    with torch.no_grad():
        loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        return loaded(torch.tensor([token_ids])).logits[0]
