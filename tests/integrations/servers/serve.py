"""Serves a tiny model with real vLLM or SGLang on loopback, on a GPU if there is one.

    kvcanary fuzz --server http://127.0.0.1:8000 -- python tests/integrations/servers/serve.py vllm 8000 [FLAG...]

The flags go to the engine. With RIG_PLANT=module:function, each of its processes calls that function as it starts.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parents[1]))


def vllm(port, folder):
    from integrations.vllm.rig import BLOCK, environment, saved_adapter_files, small_engine
    from tiny_models import tiny_model

    options = small_engine() | {"host": "127.0.0.1", "port": port, "num_gpu_blocks_override": 1 + 384 // BLOCK}
    options |= {"skip_tokenizer_init": True, "served_model_name": "tiny"}
    (folder / "options.yaml").write_text(json.dumps({name.replace("_", "-"): each for name, each in options.items()}))
    command = ["-m", "vllm.entrypoints.cli.main", "serve", kept(tiny_model("llama"), folder)]
    command += ["--config", str(folder / "options.yaml")]
    if "--enable-lora" in sys.argv:
        command += ["--lora-modules", *(f"{name}={saved_adapter_files(folder / name, ord(name))}" for name in "ab")]
    return command, environment() | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}


def sglang(port, folder):
    from integrations.sglang.models import saved_model
    from integrations.sglang.rig import environment, rendezvous, server_flags, small_engine

    options = small_engine() | {"model_path": kept(saved_model("llama"), folder), "served_model_name": "tiny"}
    if "--tokenizer-path" in sys.argv:
        del options["skip_tokenizer_init"]
    variables = environment() | rendezvous(folder) | {"RIG_BUGS": ""}
    return ["-m", "sglang.launch_server", *server_flags(options | {"port": port})], variables


def kept(model, folder):
    return str(Path(model).rename(folder / "model"))


if __name__ == "__main__":
    engine, port, *flags = sys.argv[1:]
    # Under `kvcanary`, this folder goes when the server does.
    folder = Path(tempfile.mkdtemp(dir=os.environ.get("KVCANARY_BOARD")))
    arguments, variables = {"vllm": vllm, "sglang": sglang}[engine](int(port), folder)
    variables["PYTHONPATH"] += os.pathsep + str(HERE)
    os.execve(sys.executable, [sys.executable, *arguments, *flags], os.environ | variables)
