"""The advice for single error messages, in the engine's own settings."""

import re
from typing import NamedTuple

from meshwright.base.blame import AtFault
from meshwright.measure.engine_terms import terms_of


class Remedy(NamedTuple):
    """Advice, in which `{name}` stands for one of the engine's settings."""

    advice: str
    at_fault: AtFault = "program"
    pattern: str = ""
    """The lines that it is for, as a regular expression that ignores case."""

    def text(self, engine: str | None = None) -> str:
        return self.advice.format_map(terms_of(engine))


KILLED = Remedy(
    "The process was killed from outside, most often because the host or its container ran out of "
    "memory: see `dmesg` or the scheduler's accounting. If so, request more host memory, lower "
    "{workers} or offload less.",
    "",
    r"exitcode\W+-9\b|return code = -9\b|SIGKILL\b|signal 9\b|exit code (?:137|-9)\b|\bKilled\b",
)

ENDED = Remedy(
    "This line only says that a process ended. Its own error is further up, or in its own log.",
    "",
    r"ChildFailedError|CalledProcessError|exits with return code|Exited with exit code|exitcode\W",
)

MISMATCH = Remedy(
    "Every rank of a group has to make the same calls in the same order, with the same sizes "
    "and types. Look for a branch or a shape that depends on the rank or on its data. "
    "TORCH_DISTRIBUTED_DEBUG=DETAIL checks each call as it is made."
)

# The first that matches is used.
BY_LINE = (
    Remedy(
        "The weights leave too little room for the KV cache. Raise {gpu_memory_utilization}, "
        "lower {max_model_len}, or raise {rollout_tp}.",
        pattern=r"No available memory for the cache blocks|KV cache is needed"
        r"|tokens that can be stored in KV cache",
    ),
    Remedy(
        "Something else holds part of the GPU. End that process or offload the trainer, or lower "
        "{gpu_memory_utilization} to the share that is free.",
        pattern=r"less than desired GPU memory utilization|Error in memory profiling",
    ),
    Remedy(
        "Another process holds memory on some of the GPUs. Find it with `nvidia-smi`, and end it.",
        "",
        r"memory capacity is unbalanced",
    ),
    Remedy(
        "This call cannot run inside a CUDA graph. Turn the graphs off, with `enforce_eager` for "
        "vLLM or `--disable-cuda-graph` for SGLang.",
        pattern=r"when stream is capturing|previous error during capture",
    ),
    Remedy(
        "The generation engine's workers stopped answering. Their own error, if any, is further "
        "up; otherwise look for a hung collective or a lack of host memory.",
        "",
        r"RPC call to \w+ timed out|Watchdog timeout \(self",
    ),
    Remedy(
        "A sequence is longer than a micro-batch may be. Raise {micro_batch} to the longest "
        "prompt plus response, or filter the prompts.",
        pattern=r"max_token_len must be greater",
    ),
    Remedy(
        "The batch does not divide among the ranks. Make {batch} a multiple of the micro-batch "
        "size times the number of data-parallel ranks. `mw plan` gives sizes that fit together.",
        pattern=r"only support equal chunk|Check batch related parameters"
        r"|batch.?size.{0,80}divisible by",
    ),
    Remedy(
        "The parallel degrees do not divide the model or the job. `mw plan` lists those that do.",
        pattern=r"(?:heads|layers|world.size|experts|query.groups).{0,80}(?:divisible|multiple of)",
    ),
    Remedy(
        "The weights leave too little room for the KV cache. Raise {mem_fraction_static}, or "
        "{rollout_tp}.",
        pattern=r"Not enough memory\. Please try to increase|leave no GPU memory for the KV cache",
    ),
    Remedy(
        "The generation engine could not take its memory back, since the trainer still holds it. "
        "Lower {gpu_memory_utilization}, or offload the trainer's weights and optimizer.",
        pattern=r"out of memory.{0,80}cumem_allocator|torch_memory_saver.{0,200}out of memory"
        r"|CUresult error +result=2\b",
    ),
    Remedy(
        "The engine's warm-up did not fit. Lower `max_num_seqs` or {gpu_memory_utilization}.",
        pattern=r"out of memory occurred when warming up",
    ),
    Remedy(
        "A sequence is longer than the engine allows. Raise {max_model_len} as far as the model "
        "supports, or filter or truncate the prompts.",
        pattern=r"longer than the maximum model length|maximum context length is \d",
    ),
    Remedy(
        "Lower {max_model_len} to what the model's config allows.",
        pattern=r"max_model_len .{0,20} is greater than the derived",
    ),
    Remedy(
        "vLLM's sleep mode cannot use expandable segments. Remove them from "
        "PYTORCH_CUDA_ALLOC_CONF.",
        pattern=r"Expandable segments are not compatible",
    ),
    Remedy(
        "Shared memory is full. Enlarge /dev/shm (`--shm-size` or `--ipc=host` for a container), "
        "or lower {workers}.",
        pattern=r"(?<!resource: )shared memory(?! size)|/dev/shm"
        r"|</torch_\w+>|Bus error|SIGBUS|exitcode\W+-7\b",
    ),
    Remedy(
        "The file could not be written, most often because the disk is full or a quota is used "
        "up: check `df -h`, `df -i` and the quota there. Free some space or {keep_checkpoints}, "
        "and resume from the last complete checkpoint.",
        "storage",
        r"No space left on device|quota exceeded|PytorchStreamWriter failed|file write failed"
        r"|unexpected pos|Error while serializing|File too large|Not enough (?:free )?disk space"
        r"|File \S+ cannot be opened|iostream error",
    ),
    Remedy(
        "The checkpoint is corrupt or incomplete, as after a save that was cut short or a full "
        "disk. Resume from an earlier checkpoint, or download the file again.",
        "storage",
        r"PytorchStreamReader failed|Error while deserializing|invalid load key|Ran out of input"
        r"|pickle data was truncated|unexpected EOF, expected|not a zip file"
        r"|No such file.{0,300}\.(?:metadata|distcp)\b|not a distributed checkpoint",
    ),
    Remedy(
        "The disk or the file server failed. Check that it is mounted and writable on this node, "
        "tell the operators if it is not, and resume.",
        "storage",
        r"Input/output error|Stale file handle|Read-only file system|Transport endpoint is not"
        r"|transport endpoint shutdown|Errno 14\] Bad address",
    ),
    Remedy(
        "PyTorch 2.6 and later load only tensors by default. If you trust the checkpoint, allow "
        "its classes with `torch.serialization.add_safe_globals`, or pass `weights_only=False`.",
        pattern=r"Weights only load failed",
    ),
    Remedy(
        "The checkpoint was saved from another model or parallel layout. Load it with the "
        "settings that it was saved with, or convert it first.",
        pattern=r"in loading state_dict|Missing key.{0,30}state_dict|size mismatch for"
        r"|shape mismatch for|checkpoint being loaded used a DP world size|loaded state dict",
    ),
    Remedy(
        "An InfiniBand port or adapter of this node has failed. Check `ibstat` there, report the "
        "node or its cable, and resume without it.",
        "node",
        r"\bport error|ibv_event_port_err|local catastrophic error|device fatal",
    ),
    Remedy(
        "The adapter was refused access to memory, usually the GPU's. Check that nvidia-peermem is "
        "loaded and that PCIe ACS and the IOMMU are off; NCCL_NET_GDR_LEVEL=LOC avoids the need.",
        "network",
        r"NET/IB.{0,200}(?:access violation|(?:status=|error )(?:4|9|10)\b|LOC_PROT|REM_ACCESS)",
    ),
    Remedy(
        "The adapter could not register memory. Set `ulimit -l unlimited` for the job "
        "(`--ulimit memlock=-1` for a container), and check that nvidia-peermem is loaded.",
        "",
        r"ibv_(?:reg_\w*mr\w*|create_(?:qp|cq))\b",
    ),
    Remedy(
        "The network failed between this node and its peer. At start-up, the adapters cannot "
        "reach each other: check NCCL_IB_HCA and, on RoCE, NCCL_IB_GID_INDEX. Later, the peer died "
        "or a link dropped: read the peer's log, check `ibstat` on both, test them with "
        "`ib_write_bw`, and on a congested fabric raise NCCL_IB_TIMEOUT.",
        "network",
        r"NET/(?:IB|OFI)|IBV_WC_|ibv_modify_qp",
    ),
    Remedy(
        "The ranks cannot reach each other at this address. Set NCCL_SOCKET_IFNAME and "
        "GLOO_SOCKET_IFNAME to an interface that all nodes share, and check the firewall.",
        "network",
        r"socket\w*Connect|no socket interface found|connectFullMesh|No route to host"
        r"|Unable to find (?:address|interface) for",
    ),
    Remedy(
        "Not every rank joined. Check that all nodes started, and that they agree on MASTER_ADDR, "
        "MASTER_PORT and the number of ranks.",
        "",
        r"waiting for clients|client socket has timed out|RendezvousTimeout|initializing process g",
    ),
    Remedy(
        "Ranks and devices do not pair up. Start no more ranks on a node than it has visible GPUs, "
        "and call `torch.cuda.set_device(LOCAL_RANK)` before the first collective.",
        pattern=r"Duplicate GPU detected|invalid device ordinal",
    ),
    Remedy(MISMATCH.advice, pattern=r"op\.preamble\.length|mismatch between collect"),
    Remedy(
        "Some parameters got no gradient on this rank. Freeze or use them, or set "
        "{find_unused_parameters}.",
        pattern=r"Expected to have finished reduction",
    ),
    Remedy(
        "The result changed when it was computed again, which points at the GPU. Report the node, "
        "and resume without it.",
        "node",
        r"Possible (?:transient|persistent) error|result is not reproducible",
    ),
    Remedy(
        "fp16 overflows at every loss scale. Train in bf16, or lower {learning_rate}.",
        pattern=r"loss scale (?:already at minimum|reached)",
    ),
    Remedy(
        "The model's output holds NaN, so its weights have diverged or overflow in fp16. Use bf16, "
        "or resume from an earlier checkpoint with a lower {learning_rate}.",
        pattern=r"probability tensor contains",
    ),
    Remedy(
        "A kernel used an index or an address out of range, such as a token id beyond the "
        "vocabulary. CUDA_LAUNCH_BLOCKING=1 shows which call it was. Suspect the GPU only if the "
        "same one fails with other programs.",
        pattern=r"device-side assert|illegal (?:memory access|address)|misaligned address"
        r"|Xid\b(?: \(.*?\):)? (?:13|31|43)\b|Memory access fault by GPU|illegal instruction was",
    ),
    Remedy(
        "A kernel or its GPU failed. Look for an Xid in `dmesg` on that node: if the same GPU "
        "fails again, leave the node out. Otherwise CUDA_LAUNCH_BLOCKING=1 shows the call.",
        "",
        r"unspecified launch failure|launch timed out|Cuda failure 999|CUDA error: unknown error"
        r"|CUBLAS_STATUS_(?:EXECUTION_FAILED|INTERNAL_ERROR)",
    ),
    Remedy(
        "The node's GPU driver is not working. Check `nvidia-smi` and nvidia-fabricmanager there, "
        "and resume without the node.",
        "node",
        r"system not yet initialized|Driver/library version mismatch|CUDA unknown error",
    ),
    Remedy(
        "The program was built for another GPU or a newer driver. Install a build that matches "
        "what `nvidia-smi` shows.",
        pattern=r"no kernel image is available|driver version is insufficient|driver .* too old",
    ),
    Remedy(
        "The process sees no usable GPU. Check the job's request for devices, "
        "CUDA_VISIBLE_DEVICES, and whether another process holds them.",
        "",
        r"No CUDA GPUs are available|no CUDA-capable device|busy or unavailable|no NVIDIA driver",
    ),
    Remedy(
        "Ray has fewer GPUs than the job asks for. Compare `ray status` with {ray_gpus}.",
        pattern=r"available GPUs .{0,20} less than|No available node types can fulfill"
        r"|Cannot provide a placement group",
    ),
    Remedy(
        "Ray lost a whole node: it was preempted, ran out of memory or lost its network. Read "
        "raylet.out and `dmesg` on that node, and resume.",
        "",
        r"node has died|marked (?:as )?dead|NodeDiedError|raylet .{0,20}died|node was terminated"
        r"|running on is dead",
    ),
    Remedy(
        "Ray's object store is full. Raise `--object-store-memory`, give it disk to spill to, or "
        "pass smaller batches.",
        pattern=r"ObjectStoreFull|OutOfDiskError",
    ),
    Remedy(
        "The worker died without a Python error, most often killed because its host or container "
        "ran out of memory: see `dmesg` there, and its log under /tmp/ray/session_latest/logs. If "
        "so, request more host memory or offload less.",
        "",
        r"Worker exit type|worker died or was killed|actor died unexpectedly|WorkerCrashedError"
        r"|ActorUnavailableError|OwnerDiedError|Worker proc \S+ died unexpectedly",
    ),
    Remedy(
        "The engine's own process failed. Its error is further up, in the lines of its core, "
        "scheduler or workers; if there is none, see `dmesg` for a lack of host memory.",
        "",
        r"Engine core initialization failed|EngineDeadError|Engine process failed to start"
        r"|scheduler is dead|sigquit from a child",
    ),
    Remedy(
        "Ranks have no standard input. `breakpoint()` works when `mw run` is on a terminal and "
        "the ranks are on its machine; PYTHONBREAKPOINT=0 skips it.",
        pattern=r"BdbQuit",
    ),
    Remedy(
        "Ranks have no standard input, so the program cannot ask a question. Give the answer by "
        "a setting, such as `trust_remote_code` or WANDB_API_KEY.",
        pattern=r"EOF when reading a line",
    ),
    Remedy(
        "A data-loader worker died, most often for lack of host memory. Lower {workers}; at 0, "
        "an error in the data set shows directly.",
        pattern=r"DataLoader worker",
    ),
    Remedy(
        "Native code crashed, often because an extension was built for another torch or CUDA. The "
        "stack after `Fatal Python error` names the call; PYTHONFAULTHANDLER=1 prints it.",
        pattern=r"Segmentation fault|SIGSEGV|exitcode\W+-11\b|return code = -11\b",
    ),
    Remedy(
        "An extension was built for another torch or CUDA. Reinstall it against those that the "
        "job uses, and check LD_LIBRARY_PATH.",
        pattern=r"undefined symbol|cannot open shared object|GLIBC\w*_[\d.]+' not found",
    ),
    Remedy(
        "Install it, or a version that has this name, in the environment that the job runs in, "
        "and check that the job activates that environment on every node.",
        pattern=r"No module named|command not found|cannot import name|cannot start \S+: No such",
    ),
    Remedy(
        "The program does not take these settings. Compare them with its `--help`, since names "
        "change between versions.",
        pattern=r"unrecognized arguments|arguments are required|Could not override|not in struct"
        r"|arguments are not used by",
    ),
    Remedy(
        "The Hub refused the request or cannot be reached. Check the name and HF_TOKEN, or fetch "
        "the files beforehand as an asset.",
        pattern=r"GatedRepo|gated repo|RepositoryNotFound|huggingface\.co|HfHubHTTPError",
    ),
    Remedy(
        "Check that the path exists, and that the job may use it, on every node and inside its "
        "container.",
        pattern=r"No such file or directory|FileNotFoundError|Permission denied|can't open file",
    ),
    Remedy(
        "The job has reached its limit of threads. Raise `ulimit -u` or the container's limit of "
        "processes, or lower OMP_NUM_THREADS and, under Ray, `num_cpus`.",
        pattern=r"(?:thread|fork).{0,60}Resource temporarily unavailable|can't start new thread"
        r"|BlockingIOError: \[Errno 11\] Resource",
    ),
    Remedy(
        "An extension could not be compiled. Point CUDA_HOME at a toolkit of the version that "
        "torch was built with, install ninja and a C++ compiler, and clear TORCH_EXTENSIONS_DIR.",
        pattern=r"Error building extension|CUDAMismatchException|CUDA_HOME|Ninja is required"
        r"|ds_opt_adam|Unable to JIT load",
    ),
    Remedy(
        "Several ranks changed one folder at once. Let one rank do that, and give each job its "
        "own output folder.",
        pattern=r"Directory not empty|FileExistsError|No such file.{0,200}tmp-checkpoint",
    ),
    Remedy(
        "Activation checkpointing ran the layer differently the second time. Use "
        "`use_reentrant=False`, and keep random or data-dependent shapes out of that layer.",
        pattern=r"marked? (?:a variable |as )?ready (?:twice|only once)|Recomputed values for",
    ),
    Remedy(
        "A tensor is on another device than the one it is used with. Move it to the rank's own "
        "device, and give a model that is trained in parallel no `device_map`.",
        pattern=r"Expected all tensors to be on the same device",
    ),
    Remedy(
        "Nothing in the loss requires a gradient. Check that some weights are trainable; with "
        "LoRA and activation checkpointing, call `enable_input_require_grads()`.",
        pattern=r"does not require grad and does not have a grad_fn",
    ),
    Remedy(
        "CUDA was used before the process forked. Start workers with `spawn` "
        "(VLLM_WORKER_MULTIPROC_METHOD=spawn for vLLM), or keep CUDA out of the data set.",
        pattern=r"re-initialize CUDA in forked",
    ),
    Remedy("Raise `ulimit -n` for the job, or lower {workers}.", pattern=r"Too many open files"),
    Remedy(
        "This rank only lost a peer. The cause is at the end of that peer's log, or in `dmesg` on "
        "its node if it left no message.",
        "",
        r"Connection (?:reset|closed) by|remote process exited|ncclRemoteError|Broken ?pipe",
    ),
    Remedy(
        "NCCL gives the cause only when asked. Run again with NCCL_DEBUG=WARN, and read its first "
        "warning.",
        "",
        r"nccl(?:System|Internal|UnhandledCuda)Error|ncclInvalidUsage|NCCL error",
    ),
    Remedy(
        "The job was stopped from outside: by a user, by the scheduler, or by a closed terminal "
        "(SIGHUP). `sacct` shows which; resume from the last checkpoint.",
        "",
        r"CANCELLED AT|SignalException|death signal|KeyboardInterrupt|exitcode\W+-15\b",
    ),
    KILLED,
    Remedy(
        "The process aborted, most often because NCCL's watchdog found it waiting for another "
        "rank. The reason is further up, or in its own log.",
        "",
        r"exitcode\W+-6\b|return code = -6\b",
    ),
    ENDED,
)


def remedy_for_line(line: str) -> Remedy | None:
    """Return the advice for this very message, if there is any."""
    return next((each for each in BY_LINE if re.search(each.pattern, line, re.IGNORECASE)), None)
