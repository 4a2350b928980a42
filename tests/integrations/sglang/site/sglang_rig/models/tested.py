"""SGLang imports this one model at start-up, in place of its hundreds. The plugin adds the one that a test needs."""

from sglang.srt.models.llama import LlamaForCausalLM

EntryClass = LlamaForCausalLM
