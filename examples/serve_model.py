"""A web service whose workers share one model by name. It needs `pip install gunicorn`.

    gunicorn --workers 4 --chdir examples serve_model:app
    curl 'http://127.0.0.1:8000/?text=w1+w2+w3'

Each answer names the worker that gave it, and the one process that has built the model. Kill that process:
the model lives on, and the worker that replaces it gets the same copy.
"""

import json
import os
from collections.abc import Callable, Mapping
from typing import NamedTuple
from urllib.parse import parse_qs

import torch
from torch import nn

import torchshare

WORDS = 100_000


class Service(NamedTuple):
    vocabulary: Mapping[str, int]
    model: nn.Module
    built_by: int


def build() -> Service:
    """Stands for loading a checkpoint. The weights are random, so two builds would give different scores."""
    vocabulary = torchshare.freeze({f"w{number}": number for number in range(1, WORDS)})
    model = nn.Sequential(nn.EmbeddingBag(WORDS, 128), nn.Linear(128, 3)).eval()
    return Service(vocabulary, model, os.getpid())


torch.set_num_threads(1)
service = torchshare.per_host(build, name=os.environ.get("MODEL_NAME", "example-classifier-v1"))


def app(environ: dict, start_response: Callable) -> list[bytes]:
    words = " ".join(parse_qs(environ.get("QUERY_STRING", "")).get("text", [])).split()
    if not words:
        start_response("400 Bad Request", [("Content-Type", "text/plain")])
        return [b"Give some words, as in /?text=w1+w2\n"]
    with torch.inference_mode():
        scores = service.model(torch.tensor([[service.vocabulary.get(word, 0) for word in words]]))
    answer = {"scores": scores[0].tolist(), "worker": os.getpid(), "built_by": service.built_by}
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps(answer).encode() + b"\n"]
