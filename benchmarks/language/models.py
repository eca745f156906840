"""The benchmark's models, as folders of safetensors and as the peers' files."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks import results

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BILLION = {  # The sizes of Llama 3.2 1B.
    **{"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256},
    **{"max_position_embeddings": 8192, "tie_word_embeddings": True},
}
_GGUF_NAMES = {
    **{"model.embed_tokens": "token_embd", "model.norm": "output_norm", "model.layers": "blk"},
    **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"},
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    "self_attn.o_proj": "attn_output",
}


def smol_folder() -> Path:
    from huggingface_hub import hf_hub_download

    names = "model.safetensors", "tokenizer.json", "tokenizer_config.json", "config.json"
    return [Path(hf_hub_download(SMOL, name)) for name in names][-1].parent


def billion_folder() -> Path:
    """With seeded weights. Another process makes it, and takes its memory away again."""
    if not (folder := results.WORK / "billion").exists():
        script = f"""import torch, transformers as t; torch.manual_seed(0)
model = t.AutoModelForCausalLM.from_config(t.LlamaConfig(**{_BILLION}), dtype=torch.bfloat16)
model.save_pretrained({str(folder)!r})"""
        subprocess.run([sys.executable, "-c", script], check=True)
    return folder


def gguf_file(folder: Path, name: str, kind: str) -> Path:
    """`kind` is Q4_0 or Q8_0. llama.cpp's own quantiser makes it from bfloat16."""
    import llama_cpp

    if not (path := results.WORK / f"{name}-{kind}.gguf").exists():
        _write_gguf(folder, wide := results.WORK / "wide.gguf")
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama_cpp.llama_model_quantize(bytes(wide), bytes(path), settings):
            sys.exit(f"llama.cpp cannot quantise {name}.")
        wide.unlink()
    return path


def gguf_bytes(path: Path) -> int:
    import gguf

    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


def _write_gguf(folder: Path, path: Path) -> None:
    import gguf
    import torch
    from safetensors.torch import load_file

    own, writer = json.loads((folder / "config.json").read_text()), gguf.GGUFWriter(path, "llama")
    heads = {"attn_q": own["num_attention_heads"], "attn_k": own["num_key_value_heads"]}
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(own["vocab_size"])
    writer.add_context_length(own["max_position_embeddings"])
    writer.add_embedding_length(own["hidden_size"])
    writer.add_block_count(own["num_hidden_layers"])
    writer.add_feed_forward_length(own["intermediate_size"])
    writer.add_head_count(heads["attn_q"])
    writer.add_head_count_kv(heads["attn_k"])
    writer.add_layer_norm_rms_eps(own["rms_norm_eps"])
    writer.add_rope_freq_base(own.get("rope_parameters", own)["rope_theta"])
    for name, x in load_file(folder / "model.safetensors").items():
        for theirs, ours in _GGUF_NAMES.items():
            name = name.replace(theirs, ours)
        if count := heads.get(name.split(".")[-2]):  # It turns neighbours, and not halves.
            x = x.reshape(count, 2, -1, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        if x.ndim == 1:
            writer.add_tensor(name, x.float().numpy())
        else:
            data = x.to(torch.bfloat16).contiguous().view(torch.uint8).numpy()
            writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def genai_folder(folder: Path, precision: str) -> Path:
    """With logits for a prompt's last token only, as the others have."""
    if not (to := results.WORK / f"genai-{precision}").exists():
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", folder, "-o", to]
        command += ["-p", precision, "-e", "cpu", "-c", results.WORK / "genai-cache"]
        command += ["--extra_options", "hf_token=false", "prune_lm_head=true", "accuracy_level=4"]
        subprocess.run(command, check=True, capture_output=True)
    return to
