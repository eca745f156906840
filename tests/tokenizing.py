"""A small tokenizer in the manner of SentencePiece, as Llama 2, Mistral and Gemma have."""

import json

import tokenizers

PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256))]
PIECES += [*"▁abcx", "▁the", "▁hill", "side"]


def byte_pieces(data):
    return [f"<0x{byte:02X}>" for byte in data]


def piece_tokenizer():
    vocabulary = {piece: number for number, piece in enumerate(PIECES)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.add_special_tokens(PIECES[:3])
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", "first", split=False)
    steps = tokenizers.decoders
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    marks = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.post_processor = marks
    return tokenizer


def write_files(folder, **files):
    """The tokenizer, and beside it a JSON file for each dict and a template for each string."""
    piece_tokenizer().save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        if isinstance(content, str):
            (folder / f"{name}.jinja").write_text(content)
        else:
            (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
