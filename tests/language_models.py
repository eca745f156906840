"""Small seeded language models: folders for `transformers`, and GenAI's kind of file."""

import json

import numpy as np
import onnx
import tokenizers
from onnx import TensorProto, helper, numpy_helper

VOCABULARY = 270
TEMPLATE = "{% for m in messages %}<s>{{ m.content }}{{ eos_token }}{% endfor %}<s>"
_LLAMA = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2}
_LLAMA |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 400}
FAMILIES = {
    "Llama": _LLAMA | {"tie_word_embeddings": True},
    "Qwen2": _LLAMA | {"num_hidden_layers": 1},
    "Qwen3": _LLAMA | {"num_hidden_layers": 1, "head_dim": 24},
    "Phi3": _LLAMA | {"num_hidden_layers": 1, "pad_token_id": 0},
    "GPT2": {"n_embd": 48, "n_layer": 1, "n_head": 3, "n_positions": 100},
}


def write_tokenizer(folder):
    """A token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: n for n, x in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_family(folder, family, **changes):
    """It gives the PyTorch model. No bias is zero, and no norm's gains are all ones."""
    import torch
    import transformers

    torch.manual_seed(0)
    settings = {"vocab_size": VOCABULARY, "initializer_range": 0.1, "eos_token_id": 257}
    config = getattr(transformers, f"{family}Config")(**FAMILIES[family] | settings | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in (x for x in model.parameters() if x.ndim == 1):
        weight.data += torch.randn_like(weight) / 5
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


def write_genai(folder, bits=4, zeros=False, level=4, depth=16, **attention):
    """One layer, with a tied embedding. `bits` may be 32, for plain floats."""
    rng, weights, nodes, width = np.random.default_rng(0), {}, [], 64

    def add(op, inputs, *outputs, **attrs):
        domain = "com.microsoft" if "Quantized" in op or op.endswith(("Bits", "Attention")) else ""
        nodes.append(helper.make_node(op, inputs.split(","), outputs, domain=domain, **attrs))

    def dense(x, y, name, columns, rows=width):
        if bits == 32:
            weights[name] = rng.standard_normal((rows, columns), "f") / rows**0.5
            return add("MatMul", f"{x},{name}", y)
        blocks, most = rows // 32, 2 ** (bits - 1)
        weights[name] = rng.integers(256, size=(columns, blocks, 4 * bits), dtype="B")
        weights[f"{name}_s"] = rng.uniform(-3, 3, (columns, blocks)).astype("f") / most / rows**0.5
        if zeros:
            weights[f"{name}_z"] = rng.integers(
                256, size=(columns, -(-blocks * bits // 8)), dtype="B"
            )
        sizes = {"K": rows, "N": columns, "bits": bits, "block_size": 32, "accuracy_level": level}
        add("MatMulNBits", f"{x},{name},{name}_s" + f",{name}_z" * zeros, y, **sizes)

    angles = np.outer(np.arange(300), 0.5 ** np.arange(8)).astype("f")
    weights |= {"cos": np.cos(angles), "sin": np.sin(angles), "one": np.array([1])}
    weights |= {
        "gains": rng.uniform(0.5, 1.5, width).astype("f"),
        "flat": np.array([VOCABULARY, -1]),
    }
    if bits == 32:
        weights["table"] = rng.standard_normal((VOCABULARY, width), "f")
        add("Gather", "table,input_ids", "x")
    else:
        add("Reshape", "head,flat", "table")
        inputs = "table,input_ids,head_s" + ",head_z" * zeros
        add("GatherBlockQuantized", inputs, "x", bits=bits, block_size=32, quantize_axis=1)
    add("ReduceSum", "attention_mask,one", "total", keepdims=0)
    add("Sub", "total,one", "last")
    add("Cast", "last", "lengths", to=TensorProto.INT32)
    add("ReduceMax", "total", "longest", keepdims=0)
    add("Cast", "longest", "length", to=TensorProto.INT32)
    add("SimplifiedLayerNormalization", "x,gains", "normed", epsilon=1e-5, axis=-1)
    dense("normed", "qkv", "projection", 8 * depth)
    attention = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1} | attention
    inputs = "qkv,,,past.key,past.value,lengths,length,cos,sin"
    add("GroupQueryAttention", inputs, "mixed", "present.key", "present.value", **attention)
    dense("mixed", "out", "output", width, 4 * depth)
    add("Add", "x,out", "y")
    dense("y", "logits", "head", VOCABULARY)

    def tensor(name, *shape):
        kind = TensorProto.INT64 if len(shape) == 2 else TensorProto.FLOAT
        return helper.make_tensor_value_info(name, kind, shape)

    inputs = [tensor("input_ids", "batch", "length"), tensor("attention_mask", "batch", "total")]
    inputs += [tensor(f"past.{x}", "batch", 2, "past", "depth") for x in ("key", "value")]
    outputs = [tensor("logits", "batch", "length", VOCABULARY)]
    outputs += [tensor(f"present.{x}", "batch", 2, "total", "depth") for x in ("key", "value")]
    stored = [numpy_helper.from_array(x, name) for name, x in weights.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "decoder", inputs, outputs, stored)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), folder / "model.onnx")
    return folder / "model.onnx"
