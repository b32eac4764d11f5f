"""Small random models, saved by transformers."""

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


def save_tiny_model(folder, dtype=torch.float32, max_shard_size="1GB", kind="llama", **changes):
    sizes = {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 6, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 2, "vocab_size": 258, "max_position_embeddings": CONTEXT}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=1, **sizes | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():  # norms and biases too, which start as ones and zeros
        torch.nn.init.normal_(parameter, 1 if "norm" in name else 0, 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    _byte_tokenizer().save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def their_logits(model, token_ids, dtype=torch.float32):
    with torch.no_grad():
        loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        return loaded(torch.tensor([token_ids])).logits[0]
