"""Real libraries: torch_sparse, PyG, tensordict and Lightning."""

import multiprocessing

import pytest
import torch
from torch import nn

from tests.support import TIMEOUT, needs_heap, run_script

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

RING = torch.eye(6).roll(1, 0) * torch.arange(1.0, 7.0)


@pytest.fixture
def matrix():
    return pytest.importorskip("torch_sparse").SparseTensor.from_dense(RING).fill_cache_()


def double_values(matrix):
    matrix.storage.value().mul_(2)
    parts = [part for part in vars(matrix.storage).values() if isinstance(part, torch.Tensor)]
    return matrix.storage.cached_keys(), all(part.is_shared() for part in parts), (matrix @ RING).tolist()


def test_a_sparse_tensor_crosses_as_shared_buffers_with_its_caches(peer, matrix):
    keys = matrix.storage.cached_keys()
    assert len(keys) == 5 and peer.call(double_values, matrix) == (keys, True, (2 * RING @ RING).tolist())
    assert torch.equal(matrix.to_dense(), 2 * RING)


@needs_heap
def test_a_sparse_tensor_outlives_its_sender(matrix):
    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    sender = context.Process(target=queue.put, args=(matrix,))
    sender.start(), sender.join(TIMEOUT)
    assert torch.equal(queue.get(timeout=TIMEOUT).t().to_dense(), RING.T)


def test_share_memory_covers_a_models_sparse_tensors(matrix):
    model = nn.Sequential(nn.Module())
    model[0].graphs = {"ring": [matrix]}
    model.share_memory()
    child = multiprocessing.get_context("fork").Process(target=double_values, args=(matrix,))
    child.start(), child.join(TIMEOUT)
    assert torch.equal(matrix.to_dense(), 2 * RING)


@pytest.mark.parametrize("imports", ["torch_sparse, torchshare", "torchshare, torch_sparse"])
def test_torch_sparse_may_be_imported_first_or_last(matrix, imports):
    run_script(f"""
        import torch, {imports}
        model = torch.nn.Module()
        model.matrix = torch_sparse.SparseTensor.from_dense(torch.eye(2))
        assert model.share_memory().matrix.storage.value().is_shared()
    """)


def graphs():
    geometric = pytest.importorskip("torch_geometric")
    result = []
    for nodes in range(2, 10):
        ring = torch.eye(nodes).roll(1, 0)
        edges = geometric.EdgeIndex(
            ring.nonzero().T.contiguous(), sparse_size=(nodes, nodes), sort_order="row"
        )
        result.append(
            geometric.data.Data(torch.randn(nodes, 3), edges, adj=ring.to_sparse(), name=str(nodes))
        )
    return result


def contents(batch):
    tensors = batch.x, batch.edge_index, batch.adj.to_dense(), batch.batch
    return batch.name, type(batch.edge_index), [tensor.tolist() for tensor in tensors]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_pygs_loader_gives_the_same_batches_with_workers(method):
    data = graphs()
    from torch_geometric.loader import DataLoader

    batches = list(DataLoader(data, 3, num_workers=2, multiprocessing_context=method, timeout=TIMEOUT))
    assert list(map(contents, batches)) == list(map(contents, DataLoader(data, 3)))
    assert all(batch.x.is_shared() for batch in batches)


def convolve(layer, graph):
    return layer(graph.x, graph.edge_index).tolist()


@pytest.mark.slow
def test_a_pyg_layer_computes_the_same(peer):
    graph = graphs()[3]
    from torch_geometric.nn import SAGEConv

    layer = SAGEConv(3, 2)
    assert peer.call(convolve, layer, graph) == convolve(layer, graph)


def add_one(table):
    table["nested", "x"].add_(1)
    return table.batch_size


@pytest.mark.parametrize("form", ["plain", "share_memory_", "consolidate", "memmap_"])
def test_a_tensordict_is_shared(peer, form, tmp_path):
    tensordict = pytest.importorskip("tensordict")
    table = tensordict.TensorDict({"y": torch.ones(3), "nested": {"x": torch.zeros(3, 2)}}, [3])
    if form != "plain":
        table = getattr(table, form)(*[tmp_path] * (form == "memmap_"))
    assert peer.call(add_one, table) == (3,)
    assert table["nested", "x"].tolist() == [[1, 1]] * 3
    assert type(peer.echo(table)["y"]) is type(table["y"])


LIGHTNING = """
import torchshare
import lightning, torch, tqdm
from torch.utils.data import DataLoader

class Model(lightning.LightningModule):
    def __init__(self, bar):
        super().__init__()
        self.save_hyperparameters()
        self.register_buffer("coo", torch.eye(4).roll(1, 0).to_sparse())
        self.register_buffer("csr", torch.eye(4).roll(1, 0).to_sparse_csr())
        self.gain, self.frozen = torch.nn.Parameter(torch.ones(4)), torch.nn.Parameter(torch.ones(()))
        self.frozen.register_hook(lambda gradient: gradient * 0)

    def training_step(self, x, _):
        self.hparams.bar.update()
        shifted = (self.csr @ (self.coo @ x.T)).T
        return torch.nn.functional.mse_loss(shifted * self.gain * self.frozen, 3 * x.roll(2, 1))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)

if __name__ == "__main__":
    torch.manual_seed(0)
    model = Model(tqdm.tqdm(initial=100))
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp_spawn", max_epochs=6, **quiet)
    trainer.fit(model, DataLoader(torch.randn(128, 4), 16))
    assert (model.gain - 3).abs().max() < 0.05 and model.frozen == 1
    saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=False)
    assert saved["hyper_parameters"]["bar"].n == 124 and saved["state_dict"]["coo"].is_sparse
"""


@pytest.mark.slow
def test_lightning_spawns_a_model_with_sparse_buffers_a_hook_and_a_bar():
    pytest.importorskip("lightning")
    run_script(LIGHTNING, env={"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}, timeout=150)
