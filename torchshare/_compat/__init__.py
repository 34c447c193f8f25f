"""Every private name of torch and CPython that torchshare relies on, each with its probe."""
