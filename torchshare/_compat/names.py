"""The private and undocumented names of torch, CPython and joblib that each feature uses.

A feature is off if one of its names fails its probe. The targets of patches are not repeated here, because
`_patches/installation.py` checks each as it replaces it. tests/compat/test_names.py fails if the package
uses a private name that is in neither place.
"""

from typing import NamedTuple


class Name(NamedTuple):
    """An attribute of a module, or of a class in it."""

    module: str
    attribute: str
    arguments: int | None = None  # If we call it: how many positional arguments we pass, counting `self`.

    def __str__(self) -> str:
        return f"{self.module}.{self.attribute}"


class Field(NamedTuple):
    """An attribute that the methods of a class give to its instances."""

    module: str
    owner: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.owner}.{self.name}"


def _of_tensor(*names: str) -> list[Name]:
    return [Name("torch", f"Tensor.{name}") for name in names]


def _fields(module: str, owner: str, *names: str) -> list[Field]:
    return [Field(module, owner, name) for name in names]


_COO_PARTS = _of_tensor("_indices", "_values")
_HOOK_TABLES = _of_tensor("_backward_hooks", "_post_accumulate_grad_hooks")
_MODULE_TABLES = _fields("torch.nn", "Module", "_parameters", "_buffers", "_modules")
_FAKE_TENSOR = Name("torch._subclasses", "FakeTensor")
_HAS_TORCH_FUNCTION = Name("torch.overrides", "has_torch_function_unary")
_REGISTERED_REDUCERS = Name("multiprocessing.reduction", "ForkingPickler._extra_reducers")
_REDUCTIONS = "torch.multiprocessing.reductions"
_LOADER = "torch.utils.data.dataloader"
_CONNECTION = "multiprocessing.connection"
_QUEUES = "multiprocessing.queues"

_PICKLING: list[Name | Field] = [
    *_COO_PARTS,
    *_HOOK_TABLES,
    *_of_tensor("_is_zerotensor", "_make_subclass", "_make_wrapper_subclass"),
    _FAKE_TENSOR,
    Name("torch", "Tensor._clear_non_serializable_cached_data", 1),
    Name("torch", "UntypedStorage._get_shared_fd"),
    Name("torch", "_is_functional_tensor"),
    Name("torch._C", "DisableTorchFunctionSubclass"),
    Name("torch._C", "_functorch.is_functorch_wrapped_tensor"),
    Name("torch._C", "_set_conj"),
    Name("torch._C", "_set_neg"),
    Name("torch._utils", "_set_obj_state", 2),
    Name("torch.autograd.forward_ad", "_current_level"),
    Name("torch.utils.hooks", "RemovableHandle"),
    Name(_REDUCTIONS, "reduce_storage"),
    Name(_REDUCTIONS, "reduce_tensor"),
    _REGISTERED_REDUCERS,
]

NEEDS: dict[str, list[Name | Field]] = {
    "heap": [
        _REGISTERED_REDUCERS,
        Name("torch", "UntypedStorage._cdata"),
        Name("torch", "UntypedStorage._get_shared_fd"),
        Name("torch", "UntypedStorage._new_with_weak_ptr"),
        Name("torch._C", "StorageBase.is_shared"),
    ],
    "native tensors": [
        *_COO_PARTS,
        *_HOOK_TABLES,
        *_of_tensor("_base", "_cdata"),
        Name("torch", "UntypedStorage._cdata"),
        Name("torch._C", "DispatchKey"),
        Name("torch._C", "_dispatch_keys"),
        Name("torch.autograd.forward_ad", "_current_level"),
    ],
    "freeing moved buffers": [
        *_COO_PARTS,
        *_of_tensor("_base", "_cdata"),
        Name("torch", "UntypedStorage._cdata"),
        Name("torch._C", "DisableTorchFunction"),
    ],
    "sharing tensors": [*_COO_PARTS, _FAKE_TENSOR, _HAS_TORCH_FUNCTION],
    "resizing in compiled code": [Name("torch.library", "Library._destroy", 1)],
    "repeated hooks": [*_HOOK_TABLES, _HAS_TORCH_FUNCTION],
    "sparse steps": [*_COO_PARTS],
    "pickling": _PICKLING,
    "nested tensors": [
        *_of_tensor("_nested_tensor_size", "_nested_tensor_strides", "_nested_tensor_storage_offsets"),
        Name("torch", "_nested_view_from_buffer"),
    ],
    "quantized tensors": [
        Name("torch", "TypedStorage"),
        Name("torch", "per_channel_affine"),
        Name("torch", "per_channel_affine_float_qparams"),
        Name("torch", "per_tensor_affine"),
        Name("torch", "qscheme"),
        Name("torch._utils", "_rebuild_qtensor", 7),
    ],
    "thread-local data": [Name("copyreg", "_slotnames", 1)],
    "modules": [
        *_MODULE_TABLES,
        Field("torch.nn", "Module", "_forward_pre_hooks"),
        *_fields("torch.nn", "RNNBase", "_flat_weights", "_flat_weights_names"),
        Name("torch.nn.utils.parametrize", "_inject_new_class", 1),
        Name("torch.nn.utils.parametrize", "_inject_property", 2),
    ],
    "connections": [
        Field(_CONNECTION, "Connection", "_handle"),
        Name(_CONNECTION, "Connection._check_closed", 1),
        Name(_CONNECTION, "Connection._check_writable", 1),
        Name(_CONNECTION, "Connection._send_bytes"),
        Name(_CONNECTION, "Connection._recv_bytes"),
        Name(_CONNECTION, "Connection._send"),
        Name(_CONNECTION, "Connection._recv"),
        Name(_CONNECTION, "_ForkingPickler"),
    ],
    "queues": [
        *_fields(_QUEUES, "Queue", "_buffer", "_closed", "_notempty", "_reader", "_sem", "_thread"),
        *_fields(_QUEUES, "Queue", "_recv_bytes", "_rlock", "_send_bytes", "_wlock", "_writer"),
        *_fields(_QUEUES, "SimpleQueue", "_reader", "_rlock", "_wlock", "_writer"),
        Field(_QUEUES, "JoinableQueue", "_unfinished_tasks"),
        Name(_QUEUES, "Queue._on_queue_feeder_error"),
        Name(_QUEUES, "Queue._start_thread", 1),
        Name(_QUEUES, "_ForkingPickler"),
        Field("threading", "Condition", "_waiters"),
        Name(_QUEUES, "_sentinel"),
    ],
    "pools": [*_fields("multiprocessing.pool", "Pool", "_ctx", "_inqueue", "_outqueue")],
    "executors": [
        *_fields("concurrent.futures.process", "ProcessPoolExecutor", "_call_queue", "_mp_context")
    ],
    "quick loaders": [
        Name("torch.autograd.profiler", "_is_profiler_enabled"),
        Name(_LOADER, "_DatasetKind.Map"),
        Name(_LOADER, "_BaseDataLoaderIter._next_data", 1),
        *_fields(
            _LOADER, "_BaseDataLoaderIter", "_dataset_kind", "_sampler_iter", "_num_yielded", "_dataset"
        ),
        *_fields(
            _LOADER, "_BaseDataLoaderIter", "_profile_name", "_num_workers", "_IterableDataset_len_called"
        ),
    ],
    "loader errors": [Name("torch._utils", "ExceptionWrapper")],
    "collate": [*_COO_PARTS],
    "sparse DDP": [
        *_COO_PARTS,
        *_MODULE_TABLES,
        *_of_tensor("_nnz", "_coalesced_"),
        Name("torch.distributed", "_broadcast_coalesced"),
    ],
    "DDP on shared memory": [
        Name("torch.distributed.distributed_c10d", "_get_default_store", 0),
        Name("torch.distributed.distributed_c10d", "_get_process_group_store", 1),
        Name("torch.distributed.distributed_c10d", "_world"),
        _FAKE_TENSOR,
    ],
    "freeing at join": [Field("multiprocessing.process", "BaseProcess", "_popen")],
    "torch's locks after fork": [
        Name("torch.storage", "_share_memory_lock"),
        Name("torch.storage", "_share_memory_map"),
    ],
    "fork server": [
        Name("multiprocessing.forkserver", "_forkserver"),
        Field("multiprocessing.forkserver", "ForkServer", "_preload_modules"),
        Field("multiprocessing.forkserver", "ForkServer", "_forkserver_pid"),
    ],
    "hogwild": [
        *_PICKLING,
        Name("torch", "Tensor._version"),
        Name("torch.optim", "Adam._init_group"),
        Name("random", "_inst"),
        Name("torch.distributions", "Distribution._validate_args"),
        Name("numpy.random.mtrand", "_rand"),
        *_fields("torch.optim", "Optimizer", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"),
    ],
    "joblib backend": [
        Name("cloudpickle", "Pickler._dispatch_table"),
        Name("torch._C", "_storage_Use_Count"),
        Name("joblib._parallel_backends", "AutoBatchingMixin"),
        Name("joblib._parallel_backends", "FallbackToBackend"),
        Name("joblib._parallel_backends", "ParallelBackendBase._prepare_worker_env", 2),
        Name("joblib.externals.loky.process_executor", "_ExecutorFlags.flag_as_shutting_down", 1),
        Field("joblib.externals.loky.process_executor", "ProcessPoolExecutor", "_flags"),
        Field("joblib.externals.loky.process_executor", "ProcessPoolExecutor", "_work_ids"),
    ],
    "native CUDA memory": [
        Name("torch", "UntypedStorage._cdata"),
        Name("torch", "UntypedStorage._new_with_weak_ptr"),
        Name("torch", "UntypedStorage._weak_ref"),
        Name("torch", "UntypedStorage._expired"),
        Name("torch", "UntypedStorage._free_weak_ref"),
        Name("torch", "UntypedStorage._new_shared_cuda"),
        Name("torch", "UntypedStorage._release_ipc_counter_cuda"),
        Name("torch", "UntypedStorage._share_cuda_"),
        Name("torch._C", "_construct_storage_from_data_pointer"),
        Name("torch.cuda.memory", "_host_allocator", 0),
        Name(_REDUCTIONS, "StorageWeakRef"),
    ],
}

# The code that uses one of these names looks whether it is there, and works without it.
OPTIONAL = [
    Name("torch", "UntypedStorage._swap_data_ptr_"),
    Name("torch", "Tensor._fix_weakref"),
    Name("torch._C", "_from_dlpack"),
    Name("torch._C", "_get_fp32_precision_getter"),
    Name("torch._C", "_has_Standard_Deleter"),
    Name("torch._C", "_set_fp32_precision_setter"),
    Name("torch.cuda", "_is_in_bad_fork"),
    Name("torch.jit._script", "ScriptModule"),
    Name("torch.nn.modules.module", "_WrappedHook"),
    Name("torch.nn.parameter", "UninitializedTensorMixin"),
    Name("torch.nn.utils.spectral_norm", "SpectralNorm"),
    Name("torch.nn.utils.weight_norm", "WeightNorm"),
]

# Only some objects have these attributes, or only some threads and modules these names. They are compared,
# assigned or read with a default, so there is nothing to probe.
INCIDENTAL = {
    *("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    *("_is_full_backward_hook", "_packed_params", "_tensor_name", "_torchdynamo_orig_callable"),
    *("_non_persistent_buffers_set", "_ddp_params_and_buffers_to_ignore"),
    *("_fds", "_opt_called", "_wrapped_by_lr_sched"),
    *("_optimizer_load_state_dict_post_hooks", "_optimizer_state_dict_pre_hooks"),
    *("_cuda_graph_capture_health_check", "_accelerator_graph_capture_health_check"),
    *("_target", "_handle_tasks", "_handle_results", "_ExecutorManagerThread", "_pin_memory_loop"),
    *("_abc_impl", "_initializing", "_at_fork_reinit", "_get_memory_usage", "_io", "_dynamo"),
}

# The standard library's own modules are built on these, in every version of Python that we support.
FOUNDATIONS = {"_multiprocessing", "_posixshmem", "_signal", "_semlock", "_is_mine"}

# All the names in the code of a DataLoader iterator's `__next__`, as we know it.
IN_LOADERS_NEXT = {
    *("torch", "autograd", "profiler", "record_function", "_profile_name", "_sampler_iter", "_reset"),
    *("_next_data", "_num_yielded", "_dataset_kind", "_DatasetKind", "Iterable", "_dataset", "_num_workers"),
    *("_IterableDataset_len_called", "warnings", "warn"),
}
