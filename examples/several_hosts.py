"""Train the text classifier on several hosts: Hogwild within each, and averaging between them.

On each host, with its own number as NODE:

    torchrun --nnodes 2 --node-rank NODE --master-addr FIRST_HOST examples/several_hosts.py
"""

import corpus
import torch
import torch.distributed as dist
from fasttext_model import FastText, accuracy
from hogwild_classifier import train

import torchshare
from torchshare.distributed import per_host


def main() -> None:
    dist.init_process_group("gloo")
    data = corpus.load()
    # Each host trains on its own part. Its workers split that part between them.
    examples = data.train[dist.get_rank() :: dist.get_world_size()]
    model = per_host(lambda: FastText(len(data.classes)))
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    torchshare.hogwild(train, model, optimizer=optimizer, args=(examples,), sync_every=0.2)
    checksum = sum(parameter.double().sum().item() for parameter in model.parameters())
    print(
        f"accuracy: {accuracy(model, data.held_out):.2f} (baseline {data.baseline:.2f}), weights: {checksum}"
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
