"""Two loader workers batch small graphs, and a network of PyTorch Geometric trains on them for one epoch."""

import torch
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool

NODES, EDGES, FEATURES, CLASSES = 30, 90, 16, 4


def make_graphs(count: int) -> list[Data]:
    torch.manual_seed(0)
    return [
        Data(
            torch.randn(NODES, FEATURES),
            torch.randint(NODES, (2, EDGES)),
            y=torch.tensor([number % CLASSES]),
        )
        for number in range(count)
    ]


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.head = GCNConv(FEATURES, 32), GCNConv(32, 32), nn.Linear(32, CLASSES)

    def forward(self, graphs: Data) -> torch.Tensor:
        nodes = self.first(graphs.x, graphs.edge_index).relu()
        nodes = self.second(nodes, graphs.edge_index).relu()
        return self.head(global_mean_pool(nodes, graphs.batch))


def main(graphs: list[Data]) -> float:
    torch.manual_seed(0)
    model = Network()
    optimizer, total = torch.optim.SGD(model.parameters(), lr=0.1), 0.0
    for batch in DataLoader(graphs, 32, shuffle=True, num_workers=2):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch), batch.y)
        loss.backward()
        optimizer.step()
        total += loss.item()
    return total
