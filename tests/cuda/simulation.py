"""A stand-in for a CUDA device, with real values.

Its tensors say that they are on ``cuda:0`` and keep their numbers in a CPU tensor. It enforces CUDA's rules: no
mixing with CPU tensors, no ``.numpy()``, and no waiting or copying from the host while a graph is captured. A
replayed graph repeats the recorded operators and nothing else, so Python state is baked in as on a GPU.

A capture must be on a stream of its tensors' device, and notes a garbage collection inside it. It does not simulate
the order of streams, the limits of CUDA's kernels, Triton, cuDNN, NCCL, memory or ``torch.compile``.
``install`` patches the process for good, with private parts of torch 2.14.
"""

import contextlib
import gc
import importlib
from types import SimpleNamespace

import torch
from torch.optim import optimizer
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
BACKEND = "dummy"  # What C++ sees. The autograd engine asks it for streams.
state = SimpleNamespace(graph=None, refuses_waits=False, is_busy=False, current_device=0, largest=0)

INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "_unique2", "unique_dim"}
WAITS |= {"unique_consecutive", "_linalg_check_errors", "_linalg_eigh", "bincount", "allclose"}


class Simulated(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda = torch.device("cuda", 0), True

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        self = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=torch.device(BACKEND, 0), **layout)
        self.on_host = values
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})

    def to(self, *args, **kwargs):
        def own(x):
            is_cuda = isinstance(x, str | torch.device) and torch.device(x).type == "cuda"
            return torch.device(BACKEND, 0) if is_cuda else x

        return torch._C.TensorBase.to(self, *map(own, args), **{name: own(x) for name, x in kwargs.items()})

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def data_ptr(self):
        return self.on_host.data_ptr()

    def untyped_storage(self):
        return self.on_host.untyped_storage()

    def is_shared(self):
        return True

    def cuda(self, *args, **kwargs):
        return self

    share_memory_ = record_stream = cuda

    def __repr__(self):
        return f"Simulated({self.on_host!r})"

    def __format__(self, spec):
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def __reduce_ex__(self, protocol):
        return self.on_host.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        if id(self) not in memo:
            twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
            twin.__dict__.update({name: x for name, x in self.__dict__.items() if name != "on_host"})
        return memo[id(self)]


def refuse_in_capture(what, func):
    if state.graph is not None:
        raise RuntimeError(f"Simulated CUDA: a graph is being captured, and {func} {what}.")


def wait(func):
    refuse_in_capture("waits for the device or copies from the host", func)
    if state.refuses_waits:
        raise RuntimeError(f"Simulated CUDA: {func} is a synchronizing operation.")


def enforce_rules(func, args, kwargs, on_device, on_host, stays):
    name = func.overloadpacket.__name__
    if kwargs.get("generator") is not None and stays:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if name in WAITS or (func is aten.repeat_interleave.Tensor and "output_size" not in kwargs):
        wait(func)
    if name in ("_to_copy", "copy_", "_foreach_copy_"):
        if kwargs.get("non_blocking"):
            if on_host or not stays:
                refuse_in_capture("copies between the host and the device", func)
        elif on_host or not stays:
            wait(func)
    elif name in INDEXING:
        if not isinstance(args[0], Simulated):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        host_values = name != "index" and not isinstance(args[2], Simulated)
        if host_values and args[2].ndim:
            raise RuntimeError("Expected all tensors to be on the same device (index_put_ values)")
        indices = [index for index in args[1] if index is not None]
        if any(not isinstance(x, Simulated) or (x.dtype == torch.bool and not host_values) for x in indices):
            wait(func)
    elif on_device and on_host and not name.endswith("_like") and not name.startswith("new_"):
        writes_host = func._schema.is_mutable and any(args[0] is x for x in on_host)
        if writes_host or any(x.ndim for x in on_host):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu! ({func})")
        refuse_in_capture("reads a CPU scalar, which the graph would keep for good", func)


def compute(func, args, kwargs):
    """``func`` on the host, which lacks CUDA's fused RMS normalisation."""
    if func is aten._fused_rms_norm.default:
        x, _, weight, eps = args
        scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
        return (x * scale * weight).to(x.dtype), scale
    if func is aten._fused_rms_norm_backward.default:
        grad, x, _, scale, weight, _ = args
        unit, weighted = x * scale, grad * weight
        to_x = scale * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
        return to_x, (grad * unit).reshape(-1, len(weight)).sum(0)
    return func(*args, **kwargs)


@contextlib.contextmanager
def on_the_host():
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def dispatch(func, args, kwargs):
    name, target = func.overloadpacket.__name__, kwargs.get("device")
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    on_device = [x for x in tensors if isinstance(x, Simulated)]
    to_device = target is not None and torch.device(target).type in ("cuda", BACKEND)
    if not on_device and not to_device:
        if (func._schema.is_mutable and tensors) or torch.Tag.nondeterministic_seeded in func.tags:
            refuse_in_capture("writes or draws on the host, which a replay would not repeat", func)
        return func(*args, **kwargs)
    stays = isinstance(args[0], Simulated) if name == "copy_" else to_device or target is None
    enforce_rules(func, args, kwargs, on_device, [x for x in tensors if not isinstance(x, Simulated)], stays)

    inner, options = tree_map(lambda x: x.on_host if isinstance(x, Simulated) else x, (args, dict(kwargs)))
    options |= {"device": torch.device("cpu")} if to_device else {}
    options |= {"pin_memory": False} if options.get("pin_memory") else {}
    with on_the_host():
        out = compute(func, inner, options) if state.graph is None else state.graph.record(func, inner, options)
    if not stays:
        return out
    if isinstance(out, torch.Tensor) and not (func.is_view or func._schema.is_mutable):
        state.largest = max(state.largest, out.nbytes)
    out = tree_map(lambda x: Simulated(x) if isinstance(x, torch.Tensor) else x, out)
    if name.startswith(("_foreach", "_fused_adam")) or out is None or not on_device:
        return out
    return return_and_correct_aliasing(func, args, kwargs, out)


class Dispatcher(TorchDispatchMode):
    """Catches the operators that make a tensor on the device from nothing."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


class Graph:
    replays = 0

    def __init__(self):
        self.calls, self.overwritten = [], []

    def record(self, func, args, kwargs):
        for position, argument in enumerate(func._schema.arguments):
            # Batch normalisation does not declare that it writes its statistics.
            if (argument.alias_info is not None and argument.alias_info.is_write) or "running_" in argument.name:
                written = tree_leaves(args[position] if position < len(args) else kwargs.get(argument.name))
                self.overwritten += [(x.detach(), x.clone()) for x in written if isinstance(x, torch.Tensor)]
        out = compute(func, args, kwargs)
        aliases = tree_map(lambda x: x.detach() if isinstance(x, torch.Tensor) else x, (args, kwargs, out))
        self.calls.append((func, *aliases))
        return out

    def replay(self):
        Graph.replays += 1
        with on_the_host(), torch.no_grad():
            for func, args, kwargs, out in self.calls:
                if func.is_view or torch.Tag.inplace_view in func.tags:
                    continue
                for old, new in zip(tree_leaves(out), tree_leaves(compute(func, args, kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.numel() and old.data_ptr() != new.data_ptr():
                        old.untyped_storage().copy_(new.untyped_storage()) if 0 in old.stride() else old.copy_(new)


@contextlib.contextmanager
def capture(graph, stream=None, **_):
    """A real capture computes nothing, so what this one drew and wrote is put back."""
    if (stream or Stream()).device_index != 0:
        raise RuntimeError("Simulated CUDA: the capture is on another device's stream, and would record nothing.")
    state.graph, random, collections = graph, torch.get_rng_state(), []
    gc.callbacks.append(lambda *_: collections.append(True))
    try:
        yield
    finally:
        gc.callbacks.pop()
        state.graph = None
        torch.set_rng_state(random)
        with on_the_host():
            for x, before in reversed(graph.overwritten):
                x.copy_(before)
    graph.has_collected = bool(collections)


class Stream:
    def __init__(self, device=None, *args, **kwargs):
        index = torch.device(device).index if isinstance(device, str | torch.device) else None
        self.device_index = state.current_device if index is None else index

    def __getattr__(self, name):
        return Stream


def exchange_device(index):
    before, state.current_device = state.current_device, state.current_device if index < 0 else index
    return before


class Event:
    """With ``state.is_busy``, the device has not yet got to any event, and waiting for one is a wait."""

    def __init__(self, *args, **kwargs):
        self.record = self.wait = nothing

    def query(self):
        return not state.is_busy

    def synchronize(self):
        if state.is_busy:
            wait("Event.synchronize")


def nothing(*args, **kwargs):
    return None


def install():
    importlib.import_module("torch._dynamo")  # It inspects torch.cuda as it loads.
    _setup_privateuseone_for_python_backend(BACKEND)
    torch.dummy.get_rng_state = torch.dummy.set_rng_state = nothing
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    idle = ["_lazy_init", "init", "set_device", "synchronize", "set_rng_state", "manual_seed", "manual_seed_all"]
    vars(torch.cuda).update(
        dict.fromkeys(idle, nothing),
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: state.current_device,
        _exchange_device=exchange_device,
        _maybe_exchange_device=exchange_device,
        get_rng_state=lambda *_, **__: torch.zeros(1, device="cpu"),
        is_current_stream_capturing=lambda: state.graph is not None,
        is_bf16_supported=lambda *_, **__: True,
        set_sync_debug_mode=lambda mode: vars(state).update(refuses_waits=mode == "error"),
        Stream=Stream,
        Event=Event,
        current_stream=Stream,
        stream=lambda _: contextlib.nullcontext(),
        CUDAGraph=Graph,
        graph=capture,
    )
    torch.optim.Optimizer._accelerator_graph_capture_health_check = nothing
    torch.optim.Optimizer._cuda_graph_capture_health_check = nothing
    torch.backends.cudnn.enabled = False
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)
    optimizer._foreach_supported_types.append(Simulated)
    _foreach_utils._foreach_supported_types.append(Simulated)
    Dispatcher().__enter__()
