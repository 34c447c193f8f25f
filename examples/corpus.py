"""Labelled text for the examples: read it, hold some out, and hash it into sparse batches."""

import codecs
import itertools
import random
import re
import sysconfig
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

BUCKETS = 1 << 18
STANDARD_PACKAGES = ("asyncio", "email", "importlib", "multiprocessing", "unittest", "xml")
LINES_PER_EXAMPLE = 12
HOLD_OUT_ONE_IN = 5

_TOKEN = re.compile(r"[^\W_]+")

warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)", UserWarning)


class CorpusError(Exception):
    """The input cannot be trained on."""


class Example(NamedTuple):
    text: str
    label: int


class Corpus(NamedTuple):
    classes: list[str]
    train: list[Example]
    held_out: list[Example]

    @property
    def baseline(self) -> float:
        """The held-out accuracy of always answering with the commonest held-out class."""
        return max(Counter(example.label for example in self.held_out).values()) / len(self.held_out)


class Batch(NamedTuple):
    features: torch.Tensor  # sparse CSR: a row for each example, a column for each bucket
    labels: torch.Tensor


def load(folder: Path | None = None) -> Corpus:
    """Read one class from each sub-folder of `folder`, or from each of STANDARD_PACKAGES.

    The split is the same in every process and on every run.
    """
    files = _standard_files() if folder is None else _folder_files(folder)
    classes = {name: found for name, paths in files.items() if (found := _read_documents(paths))}
    where = folder or "The standard library"
    if len(classes) < 2:
        found_text = f"only one class ({', '.join(classes)})" if classes else "no classes"
        raise CorpusError(f"{where} has {found_text}: it needs two or more sub-folders of text files.")
    corpus = Corpus(list(classes), [], [])
    for label, documents in enumerate(classes.values()):
        train, held_out = _split(documents)
        corpus.train.extend(Example(text, label) for text in train)
        corpus.held_out.extend(Example(text, label) for text in held_out)
    if not corpus.held_out:
        raise CorpusError(f"{where} has too little text to hold any out: give each class two or more files.")
    return corpus


def _standard_files() -> dict[str, list[Path]]:
    # Only some installations of Python include a package's own tests. They are left out, so that the corpus
    # does not depend on that.
    root = Path(sysconfig.get_path("stdlib"))
    return {
        name: sorted(
            path for path in (root / name).rglob("*.py") if "test" not in path.relative_to(root).parts
        )
        for name in STANDARD_PACKAGES
    }


def _folder_files(folder: Path) -> dict[str, list[Path]]:
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise CorpusError(f"{folder} {problem}: give a folder with one sub-folder of text files per class.")
    files: dict[str, list[Path]] = {}
    for child in sorted(folder.iterdir()):
        if child.is_dir() and not child.name.startswith("."):
            files[child.name] = sorted(path for path in child.rglob("[!.]*") if path.is_file())
    return files


def _read_documents(paths: list[Path]) -> list[list[str]]:
    """Split each file into passages of LINES_PER_EXAMPLE lines. Files with no words are skipped."""
    documents = []
    for path in paths:
        try:
            text = decode(path.read_bytes())
        except OSError as error:
            raise CorpusError(f"{path} cannot be read: {error.strerror}.") from error
        lines = [line for line in text.splitlines() if _TOKEN.search(line)]
        starts = range(0, len(lines), LINES_PER_EXAMPLE)
        if lines:
            documents.append(["\n".join(lines[start : start + LINES_PER_EXAMPLE]) for start in starts])
    return documents


def decode(data: bytes) -> str:
    """Decode by the byte-order mark if there is one, else as UTF-8, else as Latin-1, which never fails."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return data.decode("utf-32", "replace")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("latin-1")


def _split(documents: list[list[str]]) -> tuple[list[str], list[str]]:
    """Split one class into training passages and held-out passages.

    Whole files are held out, so that the score is for files that the model has not seen. If the class has
    only one file, the end of that file is held out.
    """
    if len(documents) == 1:
        (passages,) = documents
        cut = max(1, len(passages) - max(1, len(passages) // HOLD_OUT_ONE_IN))
        return passages[:cut], passages[cut:]
    shuffled = random.Random(0).sample(documents, len(documents))
    cut = max(1, len(shuffled) // HOLD_OUT_ONE_IN)
    return list(itertools.chain(*shuffled[cut:])), list(itertools.chain(*shuffled[:cut]))


def hashed_ngrams(text: str) -> list[int]:
    """The buckets of the words and word pairs of `text`, sorted."""
    words = _TOKEN.findall(text.lower())
    ngrams = {*words, *map(" ".join, itertools.pairwise(words))}
    # This uses CRC32 because the built-in hash() of a string differs between spawned processes.
    return sorted({zlib.crc32(ngram.encode()) % BUCKETS for ngram in ngrams})


def to_batch(examples: Sequence[Example]) -> Batch:
    """Each row of features is scaled to a norm of 1, so that long and short texts weigh the same."""
    rows = [hashed_ngrams(example.text) for example in examples]
    lengths = torch.tensor([len(row) for row in rows])
    features = torch.sparse_csr_tensor(
        torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]),
        torch.tensor(list(itertools.chain(*rows)), dtype=torch.int64),
        lengths.rsqrt().repeat_interleave(lengths),
        size=(len(rows), BUCKETS),
    )
    return Batch(features, torch.tensor([example.label for example in examples]))


def batches(examples: Sequence[Example], count: int, size: int, seed: int) -> Iterator[Batch]:
    """`count` batches of `size` examples, from as many shuffled passes as that takes."""
    rng = random.Random(seed)
    stream = itertools.chain.from_iterable(rng.sample(examples, len(examples)) for _ in itertools.count())
    for _ in range(count):
        yield to_batch(list(itertools.islice(stream, size)))
