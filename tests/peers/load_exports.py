"""Loads exports as a user of the installed transformers would, and saves what came of each.

Usage: load_exports.py TEXT_FILE RESULTS_FILE FOLDER...
"""

import logging
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers


class Complaints(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def load(folder: Path, text: str) -> dict[str, Any]:
    generates = (folder / "generation_config.json").exists()
    kind = transformers.AutoModelForCausalLM if generates else transformers.AutoModelForMaskedLM
    model, report = kind.from_pretrained(folder, dtype="auto", output_loading_info=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(text, return_tensors="pt")
    dtype = str(model.dtype)
    logits = model.float()(**inputs).logits[0]
    if generates:
        model.generate(**inputs, max_new_tokens=1)
        model.generation_config.validate(strict=True)
    return {
        "report": {key: list(names) for key, names in report.items()},
        "dtype": dtype,
        "is_tied": model.get_output_embeddings().weight is model.get_input_embeddings().weight,
        "inputs": {name: values[0].tolist() for name, values in inputs.items()},
        "start": model.generation_config.bos_token_id if generates else None,
        "end": model.generation_config.eos_token_id if generates else None,
        "logits": logits[:, :1000].clone(),
    }


@torch.no_grad()
def main(text_file: Path, results_file: Path, *folders: Path) -> None:
    torch.set_num_threads(1)
    results: dict[str, Any] = {"version": transformers.__version__}
    for folder in folders:
        logged = Complaints()
        transformers.logging.add_handler(logged)
        with warnings.catch_warnings(record=True) as warned:
            try:
                result = load(folder, text_file.read_bytes().decode())
            except Exception as error:  # noqa: BLE001 (one export must not hide the others)
                result = {"error": repr(error)}
        complaints = logged.messages + [str(warning.message) for warning in warned]
        results[str(folder)] = result | {"complaints": complaints}
    torch.save(results, results_file)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
