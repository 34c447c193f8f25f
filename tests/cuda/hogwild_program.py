"""A whole program as a user would write it: two workers fit a line on the GPU, with a shared optimizer."""

import torch

import torchshare
from torchshare._commands.selftest.cuda.routes import CudaRoute


def loss_of(model):
    inputs = torch.randn(64, 8).to("cuda:0")
    return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()


def train(worker):
    for _ in range(100):
        worker.optimizer.zero_grad()
        loss = loss_of(worker.model)
        loss.backward()
        worker.optimizer.step()
    return loss.detach()


def main():
    model = torch.nn.Linear(8, 1).to("cuda:0")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
    before = loss_of(model).item()
    results = torchshare.hogwild(train, model, optimizer=optimizer, workers=2, timeout=60)
    after = loss_of(model).item()
    print(f"loss: {before:.3g} before, {after:.3g} after; the workers' last: {[it.item() for it in results]}")
    assert after < before / 100, "the parent's model has not learnt"
    momenta = [state["momentum_buffer"] for state in optimizer.state.values()]
    assert len(momenta) == 2
    for tensor in [*model.parameters(), *momenta]:
        CudaRoute.NATIVE.expect_memory(tensor)


if __name__ == "__main__":
    main()
