"""A web service whose workers share one model, which is replaced while they run. It needs gunicorn.

    gunicorn --workers 4 --chdir examples serve_model:app
    curl 'http://127.0.0.1:8000/?text=w1+w2+w3'
    python examples/serve_model.py      # deploys new weights into the running service

Each answer names the worker that gave it, and the process that has loaded the model. Kill any of them: the
model lives on, and a worker that replaces another gets the same copy.
"""

import json
import os
import sys
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs

import torch
from torch import nn

import torchshare

NAME = os.environ.get("MODEL_NAME", "example-classifier")
WORDS = 100_000


def load() -> dict[str, Any]:
    """Stands for loading a checkpoint. The weights are random, so each load gives different scores."""
    torch.seed()
    return {
        "vocabulary": torchshare.freeze({f"w{number}": number for number in range(1, WORDS)}),
        "model": nn.Sequential(nn.EmbeddingBag(WORDS, 128), nn.Linear(128, 3)).eval(),
        "loaded_by": os.getpid(),
    }


def app(environ: dict, start_response: Callable) -> list[bytes]:
    words = " ".join(parse_qs(environ.get("QUERY_STRING", "")).get("text", [])).split()
    if not words:
        start_response("400 Bad Request", [("Content-Type", "text/plain")])
        return [b"Give some words, as in /?text=w1+w2\n"]
    version = served.get()  # once for each request, so that the vocabulary and the model belong together
    with torch.inference_mode():
        scores = version["model"](torch.tensor([[version["vocabulary"].get(word, 0) for word in words]]))
    answer = {"scores": scores[0].tolist(), "worker": os.getpid(), "loaded_by": version["loaded_by"]}
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps(answer).encode() + b"\n"]


torch.set_num_threads(1)
if __name__ == "__main__":
    served = torchshare.per_host(lambda: sys.exit("The service is not running."), name=NAME)
    print(f"process {os.getpid()} has deployed version {served.publish(load())}")
else:
    served = torchshare.per_host(lambda: torchshare.Latest(load()), name=NAME)
