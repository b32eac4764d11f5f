"""SmolLM2-135M-Instruct, which is downloaded on the first run."""

from pydoc_data.topics import topics

import huggingface_hub
import pytest
import torch
import transformers
from support.numbers import error
from support.processes import output_of
from support.tiny_model import their_logits

import octavo
from octavo.cli.answering import DEFAULT_MODEL


@pytest.fixture(scope="module")
def llm():
    try:
        huggingface_hub.hf_hub_download(DEFAULT_MODEL, "model.safetensors")
    except (huggingface_hub.errors.LocalEntryNotFoundError, huggingface_hub.errors.HfHubHTTPError) as failure:
        pytest.skip(f"the hub cannot be reached: {failure}")
    return octavo.LLM(DEFAULT_MODEL)


def test_logits_are_as_close_to_fp32_as_those_of_bf16_transformers(llm):
    tokens = llm.tokenizer.encode(topics["naming"])[:160]
    exact = their_logits(DEFAULT_MODEL, tokens)
    assert error(llm.logits(tokens), exact) <= error(their_logits(DEFAULT_MODEL, tokens, torch.bfloat16), exact)


def test_a_chat_is_encoded_as_transformers_does(llm):
    chat = [{"role": "user", "content": "  Naïve café: 1234 你好 🙂\n"}]
    theirs = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL).apply_chat_template(
        chat, add_generation_prompt=True
    )
    assert llm.tokenizer.encode(llm.tokenizer.render_chat(chat), add_special_tokens=False) == theirs.input_ids


def test_the_command_answers_without_torch(llm):
    program = """
        import sys
        sys.modules["torch"] = sys.modules["transformers"] = None
        from octavo.cli.app import main
        main()
    """
    assert "Paris" in output_of(program, "generate", "What is the capital of France?", "--max-tokens", 20)
