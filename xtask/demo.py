"""The demo's steps outside trtforge: fetch MiniLM and tokenize sentences, then show the result."""

import argparse
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The ferry leaves the harbour at dawn.",
    "The boat sets sail early in the morning.",
    "Bake the loaf until its crust is golden.",
]


def prepare(folder: Path) -> None:
    hf_hub_download(REPOSITORY, "onnx/model.onnx", local_dir=folder)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json", local_dir=folder))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(SENTENCES)
    inputs = {
        "input_ids": [encoding.ids for encoding in encodings],
        "attention_mask": [encoding.attention_mask for encoding in encodings],
        "token_type_ids": [encoding.type_ids for encoding in encodings],
    }
    (folder / "inputs").mkdir(exist_ok=True)
    for name, rows in inputs.items():
        np.save(folder / "inputs" / f"{name}.npy", np.array(rows, dtype=np.int64))


def show(folder: Path) -> None:
    states = onnx.numpy_helper.to_array(onnx.load_tensor(folder / "outputs/output_0.pb"))
    mask = np.load(folder / "inputs/attention_mask.npy")
    embeddings = (states * mask[..., None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    print(f"Similarity to {SENTENCES[0]!r}:")
    for sentence, embedding in zip(SENTENCES[1:], embeddings[1:], strict=True):
        print(f"  {embedding @ embeddings[0]:5.2f}  {sentence}")


def main() -> None:
    steps = {"prepare": prepare, "show": show}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=steps)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    steps[arguments.step](arguments.folder)


if __name__ == "__main__":
    main()
