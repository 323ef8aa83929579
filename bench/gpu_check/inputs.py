"""Configurations and records, made on the spot."""

import json
import random
import threading
from pathlib import Path

import programs

from .models import SMALL, Model
from .session import Session, json_lines

SAMPLE = programs.ROOT / "samples/sample.txt"
# How the file of each kind of tokenizer ends.
TOKENIZERS = {"wordpiece": ".vocab", "bpe": ".tokenizer.json"}


class Inputs:
    """Makes each thing once, whichever thread asks first."""

    def __init__(self, session: Session) -> None:
        self.session, self.lock = session, threading.Lock()

    def config(self, model: Model, **changes: object) -> Path:
        path = self.session.path("config").with_suffix(".json")
        path.write_text(json.dumps(model.config() | changes))
        return path

    def shards(
        self, length: int, tokens: int, masked_percent: int = 15, short_percent: int = 10
    ) -> Path:
        """BERT's records of this length, from text of about that many tokens."""
        folder = self.session.folder / f"shards-{length}-{tokens}-{masked_percent}-{short_percent}"
        with self.lock:
            if not folder.exists():
                # Documents of many records each, so that there is no more padding than books give.
                text = self.text(tokens, min(60 * length, tokens))
                flags: dict[str, object] = {"max_seq_length": length, "shards": 8, "dupe_factor": 1}
                flags["masked_lm_prob"] = masked_percent / 100
                flags["short_seq_prob"] = short_percent / 100
                flags["max_predictions_per_seq"] = -(-length * masked_percent // 100)
                self.create_shards(folder, text, "wordpiece", **flags)
        return folder

    def packed_shards(self, length: int, tokens: int) -> Path:
        """Likewise for a decoder on one rank, with a few documents in most records."""
        folder = self.session.folder / f"packed-{length}-{tokens}"
        with self.lock:
            if not folder.exists():
                text = self.text(tokens, length)
                flags = {"max_seq_length": length, "layout": "packed", "shards": 1}
                self.create_shards(folder, text, "bpe", **flags)
        return folder

    def end_token(self, packed_shards: Path) -> int:
        tokenizer = json.loads(packed_shards.with_suffix(TOKENIZERS["bpe"]).read_text("utf-8"))
        added = {token["content"]: int(token["id"]) for token in tokenizer["added_tokens"]}
        return added["<|endoftext|>"]

    def create_shards(self, folder: Path, text: str, kind: str, **flags: object) -> None:
        source, tokenizer = folder.with_suffix(".text"), folder.with_suffix(TOKENIZERS[kind])
        source.write_text(text, "utf-8")
        size = SMALL.vocabulary - 1 if self.session.flags.small else 1000
        words = ["shard-tool", "vocab", str(self.session.flags.corpus or SAMPLE)]
        self.session.run(programs.command(*words, kind=kind, size=size, output_file=tokenizer))
        flags |= {"input_file": source, "vocab_file": tokenizer, "output_dir": folder}
        self.session.run(programs.command("shard-tool", "create", **flags))

    def text(self, tokens: int, document: int) -> str:
        """Made from the sample, a document ends with the sentence that passes so many characters."""
        characters = 3 * tokens
        if corpus := self.session.flags.corpus:
            with Path(corpus).open(encoding="utf-8") as file:
                return file.read(characters)
        sentences = [line for line in SAMPLE.read_text("utf-8").splitlines() if line.strip()]
        draw, text, in_document = random.Random(0), [], 0
        while characters > 0:
            text.append(draw.choice(sentences) + "\n")
            characters -= len(text[-1])
            in_document += len(text[-1])
            if in_document > document:
                text.append("\n")
                in_document = 0
        return "".join(text)

    def census(self, shards: Path) -> tuple[list[int], int]:
        """Each record's real length, and the predictions in all of them."""
        files = sorted(shards.glob("*.tfrecord"))
        lines = self.session.run(programs.command("shard-tool", "inspect", *files, "--json"))
        records = json_lines(lines)
        if "masked_lm_weights" not in records[0]:
            lengths = [len(record["input_ids"]) for record in records]
            return lengths, sum(lengths) - len(lengths)
        predictions = sum(sum(record["masked_lm_weights"]) for record in records)
        return [sum(record["input_mask"]) for record in records], round(predictions)
