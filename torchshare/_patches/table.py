"""Every change that torchshare makes, by feature, in the order in which they are applied."""

from . import bars, channels, collate, ddp, forks, hooks, joblib, storage, tensor

FEATURES = [
    *storage.FEATURES,
    *tensor.FEATURES,
    *hooks.FEATURES,
    *channels.FEATURES,
    *collate.FEATURES,
    *ddp.FEATURES,
    *forks.FEATURES,
    *bars.FEATURES,
    *joblib.FEATURES,
]
