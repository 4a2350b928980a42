"""transformers answers wrongly when `generate` gets a cache and also looks its prompt up. This needs no kvcanary.

python examples/transformers_reused_cache.py
kvcanary run -- python examples/transformers_reused_cache.py
"""

import copy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
prompt = tokenizer("The password is marigold. Once more, the password is", return_tensors="pt")
with torch.no_grad():
    outputs = model(prompt["input_ids"][:, :-2], use_cache=True)
cache_name = "cache" if "cache" in outputs else "past_key_values"

for name, options in {"with the cache": {}, "with prompt lookup too": {"prompt_lookup_num_tokens": 3}}.items():
    cache = copy.deepcopy(outputs[cache_name])
    (tokens,) = model.generate(**prompt, **{cache_name: cache}, **options, max_new_tokens=8, do_sample=False)
    print(f"{name}: {tokenizer.decode(tokens)!r}, {len(tokens)} tokens, {cache.get_seq_length()} in the cache")
