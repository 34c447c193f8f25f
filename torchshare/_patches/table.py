"""Every change that torchshare makes, by feature, in the order in which they are applied."""

from . import bars, channels, collate, ddp, fork_server, forks, hooks, joblib, storage, tensor

FEATURES = [
    *storage.FEATURES,
    *tensor.FEATURES,
    *hooks.FEATURES,
    *channels.FEATURES,
    *collate.FEATURES,
    *ddp.FEATURES,
    *forks.FEATURES,
    *fork_server.FEATURES,
    *bars.FEATURES,
    *joblib.FEATURES,
]
