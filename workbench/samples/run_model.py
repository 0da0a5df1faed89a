"""Runs the model in this folder, checks it against its saved answers, and times it on this machine.

pip install onnxruntime tokenizers
python run_model.py "A text to classify"
"""

import json
import statistics
import sys
import timeit
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

TOLERANCE = 0.05
"""Of the largest output. Integer kernels round a little differently from one processor to the next."""


def main() -> None:
    folder = Path(__file__).parent
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    names = [value.name for value in session.get_inputs()]
    config = json.loads((folder / "config.json").read_bytes())

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(config.get("max_position_embeddings", 514) - 2)
    text, *pair = sys.argv[1:] or ["A small model that gives the same answers."]
    encoded = tokenizer.encode(text, pair[0] if pair else None)
    arrays = {"input_ids": encoded.ids, "attention_mask": encoded.attention_mask, "token_type_ids": encoded.type_ids}
    inputs = {name: np.array([arrays[name]], dtype=np.int64) for name in names}
    output = session.run(None, inputs)[0][0]
    print("output:", output)
    if output.ndim == 1:
        print("answer:", config.get("id2label", {}).get(str(output.argmax()), output.argmax()))

    seconds = timeit.repeat(lambda: session.run(None, inputs), number=1, repeat=60)[10:]
    print(f"median of {len(seconds)} calls with {len(encoded.ids)} tokens: {1000 * statistics.median(seconds):.1f} ms")

    with np.load(folder / "cases.npz") as cases:
        for case in [key.removesuffix("expected") for key in cases if key.endswith("/expected")]:
            expected = cases[case + "expected"]
            error = np.abs(session.run(None, {name: cases[case + name] for name in names})[0] - expected).max()
            if not error <= TOLERANCE * max(1, np.abs(expected).max()):
                sys.exit(f"This machine is {error:.3g} away from the saved answers. Export again with reduce_range on.")
    print("The saved answers match.")


if __name__ == "__main__":
    main()
