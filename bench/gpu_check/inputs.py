"""Models and records, made on the spot."""

import json
import random
import threading
from dataclasses import dataclass
from pathlib import Path

import programs

from .session import Session, json_lines

SAMPLE = programs.ROOT / "samples/sample.txt"


@dataclass(frozen=True)
class Model:
    name: str
    layers: int
    hidden: int
    vocabulary: int = 30522

    def config(self) -> dict[str, object]:
        return {
            "vocab_size": self.vocabulary,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "num_attention_heads": self.hidden // 64,
            "intermediate_size": 4 * self.hidden,
            "max_position_embeddings": 512,
            "type_vocab_size": 2,
            "hidden_act": "gelu_new",
        }

    def operations(self, lengths: list[int], predictions: int) -> float:
        """The operations of a step's products, forward and backward, on real tokens only."""
        layer = sum(12 * self.hidden**2 * n + 2 * self.hidden * n**2 for n in lengths)
        head = predictions * self.hidden * (self.hidden + self.vocabulary)
        return 6.0 * (self.layers * layer + head)


SMALL = Model("a small BERT", 1, 64, 301)
TINY = Model("BERT-tiny", 2, 128)
BASE = Model("BERT-base", 12, 768)
LARGE = Model("BERT-large", 24, 1024)


class Inputs:
    """Makes each thing once, whichever thread asks first."""

    def __init__(self, session: Session) -> None:
        self.session, self.lock = session, threading.Lock()

    def config(self, model: Model) -> Path:
        path = self.session.path("config").with_suffix(".json")
        path.write_text(json.dumps(model.config()))
        return path

    def shards(self, length: int, tokens: int) -> Path:
        """Records of this length, from text of about that many tokens."""
        folder = self.session.folder / f"shards-{length}-{tokens}"
        with self.lock:
            if not folder.exists():
                self.create_shards(folder, length, tokens)
        return folder

    def create_shards(self, folder: Path, length: int, tokens: int) -> None:
        text, vocabulary = folder.with_suffix(".text"), folder.with_suffix(".vocab")
        text.write_text(self.text(length, tokens), "utf-8")
        size = SMALL.vocabulary - 1 if self.session.flags.small else 1000
        source = self.session.flags.corpus or SAMPLE
        self.session.run(
            programs.command("shard-tool", "vocab", source, size=size, output_file=vocabulary)
        )
        create = programs.command(
            "shard-tool",
            "create",
            input_file=text,
            vocab_file=vocabulary,
            output_dir=folder,
            shards=8,
            max_seq_length=length,
            max_predictions_per_seq=-(-length * 15 // 100),
            dupe_factor=1,
        )
        self.session.run(create)

    def text(self, length: int, tokens: int) -> str:
        characters = 3 * tokens
        if corpus := self.session.flags.corpus:
            with Path(corpus).open(encoding="utf-8") as file:
                return file.read(characters)
        # Documents of many records each, so that there is no more padding than books give.
        sentences = [line for line in SAMPLE.read_text("utf-8").splitlines() if line.strip()]
        draw, text, in_document = random.Random(0), [], 0
        while characters > 0:
            text.append(draw.choice(sentences) + "\n")
            characters -= len(text[-1])
            in_document += len(text[-1])
            if in_document > min(60 * length, tokens):
                text.append("\n")
                in_document = 0
        return "".join(text)

    def census(self, shards: Path) -> tuple[list[int], int]:
        """Each record's real length, and the predictions in all of them."""
        files = sorted(shards.glob("*.tfrecord"))
        lines = self.session.run(programs.command("shard-tool", "inspect", *files, "--json"))
        records = json_lines(lines)
        predictions = sum(sum(record["masked_lm_weights"]) for record in records)
        return [sum(record["input_mask"]) for record in records], round(predictions)
