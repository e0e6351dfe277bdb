"""The log messages that identify each kind of failure."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "device_oom",
    "host_oom",
    "collective_timeout",
    "nan_loss",
    "hardware",
    "address_in_use",
    "time_limit",
    "preempted",
    "stalled",
    "error",
]
Weight = Literal["cause", "ending", "exception", "symptom", "aftermath", "context"]
"""How strongly a message explains a failure.

A cause explains a failure by itself. An ending comes from outside the job. An exception is any
other error of the program. A symptom is what the healthy ranks see when one is lost, and the
aftermath says only that something died. Context is no failure, but tells which rank one concerns.
"""


@dataclass(frozen=True)
class Signature:
    """A message that points to one kind of failure."""

    kind: Kind
    weight: Weight
    clues: tuple[str, ...]
    """Lower-case literals, of which a matching line holds one. Logs are searched for these."""
    pattern: str = ""
    """A regular expression that the line must also match, ignoring case."""
    unless: str = ""
    """A regular expression that rules the line out."""


# Xids 13, 31 and 43 are faults of the program, and 45 is only the clean-up after another.
_HARDWARE_XIDS = "48|6[1-4]|74|79|9[245]|109|11[09]|12[0-3]|14[03-9]|15[04-9]|17[12]"
_DEVICES = "cuda|hip|npu|xpu|musa|mps backend|gpu|nccl|rccl|triton|device|mlu"
# vLLM says at every start what to do "if you are running out of memory".
_HYPOTHETICAL = (
    r"\b(?:if|may|might|could|avoid|prevent|risk of) (?:[\w']+ ){0,4}?"
    r"(?:out of memory|be preempted)"
)
_ASCEND_CODE = r"error code(?: is |: ?)"

SIGNATURES = (
    Signature(
        "device_oom",
        "cause",
        ("out of memory", "outofmemory", "out_of_memory"),
        rf"\b(?:{_DEVICES})\b.{{0,60}}out of memory|out of memory.{{0,40}}\b(?:{_DEVICES}|hbm|vmem)"
        r"|(?:torch|cuda|npu|cupy)[\w.]*\.OutOfMemoryError(?::|$)|^OutOfMemoryError:"
        r"|hipErrorOutOfMemory|CUDA_ERROR_OUT_OF_MEMORY|RESOURCE.?EXHAUSTED"
        r"|out of memory while trying to allocate|OutOfMemoryError: Allocation on device",
        unless=rf"ray\.exceptions\.OutOfMemory|out of host memory|device=cpu|{_HYPOTHETICAL}"
        r"|this is not a failure",
    ),
    Signature(
        "device_oom",
        "cause",
        ("resource_exhausted", "resourceexhausted"),
        r"allocat|\bhbm\b|\boom\b|attempting to reserve|byte size of input/output",
        unless=r"quota|host memory",
    ),
    Signature(
        "device_oom",
        "cause",
        ("207001", "el0004", "ei0007", "for new constant"),
        rf"{_ASCEND_CODE}207001|\bEL0004\)?:|\bEI0007\)?:.*Memory resources are exhausted"
        r"|Failed to allocate \d+ bytes for new constant",
    ),
    Signature(
        "device_oom",
        "cause",
        (
            "cudaerrormemoryallocation",
            "_status_alloc_failed",
            "hsa_status_error_out_of_resources",
            "out_of_device_memory",
            "acl_error_rt_memory_allocation",
            "ur_result_error_out_of_resources",
            "failed to cuda calloc",
            "curesult error  result=2 ",
            "leave no gpu memory for the kv cache",
            "no available memory for the cache blocks",
            "not enough memory. please try to increase",
            "is less than desired gpu memory utilization",
            "kv cache is needed",
            "tokens that can be stored in kv cache",
        ),
        unless=r"Call returned HSA_",  # rocminfo, where it may not open the device.
    ),
    Signature(
        "host_oom",
        "cause",
        ("oom-kill", "oom_kill", "oom kill", "oomkill", "out of memory", "out_of_memory"),
        r"detected \d+ oom.kill|invoked oom-killer|oom-kill:|OOMKilled|task \S+ OOM Killed"
        r"|tasks? [\d,-]+: Out Of Memory|out of memory: kill|State\W+OUT_OF_MEMORY"
        r"|out of host memory|\|OUT_OF_MEMORY\b",
    ),
    Signature(
        "host_oom",
        "cause",
        ("memoryerror", "cannot allocate memory"),
        r"(?<![a-z])(?:_Array)?MemoryError(?::|$)|ray\.exceptions\.OutOfMemoryError"
        r"|errno.{0,4}12\b|fork|mmap",
        unless=r"static TLS|ibv_",
    ),
    Signature(
        "host_oom",
        "cause",
        (
            "std::bad_alloc",
            "defaultcpuallocator: can't allocate memory",
            "defaultcpuallocator: not enough memory",
            "exceeded job memory limit",
            "exceeded step memory limit",
            "exceeded memory limit",
            "pbs: job killed: mem",
            "pbs: job killed: vmem",
            "cgroup/oom: killed",
            "term_memlimit",
            "due to the node running low on memory",
            "killed due to memory pressure",
            "insufficient shared memory (shm)",
            "workers are out of shared memory",
            "has exceeded memory allocation",
        ),
    ),
    # With no memory left for its message, torch's CPU allocator gives only its first 15 characters.
    Signature("host_oom", "cause", ("[enforce fail a",), r"Error: \[enforce fail a\s*$"),
    Signature(
        "hardware", "cause", ("xid (", "xid "), rf"\bXid\b(?: \(.*?\):)? (?:{_HARDWARE_XIDS})\b"
    ),
    Signature("hardware", "cause", ("sxid (",), r": \d+, Fatal"),
    Signature("hardware", "cause", ("507053", "507054"), rf"{_ASCEND_CODE}50705[34]"),
    Signature(
        "hardware",
        "cause",
        ("uncorrectable", "ecc error", "ecc_error"),
        r"uncorrectable (?:\w+ ){0,2}errors? (?:encountered|detected)|ECC_?Uncorrectable"
        r"|Nvlink_?Uncorrectable|(?:multi|double).bit ECC|hbm.{0,20}ecc|\bECC error",
        unless=r"\b(?:0|no) (?:\w+ ){0,3}errors?|errors?\W*(?:0|N/A|none)\b|\bcorrectable"
        r"|ECC Errors\s*$|ecc error check",
    ),
    Signature(
        "hardware",
        "cause",
        (
            "fallen off the bus",
            "gpu is lost",
            "gpu requires reset",
            "unable to determine the device handle",
            "invalid access of peer gpu memory over nvlink or a hardware error",
            "hiperroreccnotcorrectable",
            "hw exception by gpu node",
            "amdgpu: gpu reset",
            "gpu hang",
            "uncorrectable hardware error",
            "uce error",
            "acl_error_rt_device_mem_error",
            "due to node failure",
            "node failure on",
            "ibv_event_port_err",
            "got async event : port error",
            "ici link failure",
        ),
        unless=r"[a-z]uce error",
    ),
    Signature(
        "nan_loss",
        "cause",
        (
            "found nan",
            "found inf",
            "nan loss",
            "inf loss",
            "loss is nan",
            "loss is inf",
            "loss is not finite",
            "non-finite loss",
            "loss became nan",
            "loss became infinite",
            "is non-finite, so it cannot be clipped",
            "minimum loss scale reached",
            "nan detected",
            "unexpected result nan",
            "unexpected result inf",
            "detected nan",
            "probability tensor contains either",
            "nan in loss",
            "returned nan values",
            "loss scale already at minimum",
        ),
        unless=r"skip|ignor|warn|check_for|\bno nan|found inf[a-z]{3}",
    ),
    Signature(
        "address_in_use",
        "cause",
        ("address already in use", "eaddrinuse", "ej0003:", "ej0003):", "have been bound already"),
        # Servers that look for a free port say this too.
        unless=r"retry|trying|another port|next port|\[W(?:\d+ [\d:.]+)? socket",
    ),
    Signature(
        "time_limit",
        "ending",
        (
            "due to time limit",
            "pbs: job killed: walltime",
            "pbs: job killed: cput",
            "term_runlimit",
            "job was active longer than specified deadline",
            "has exceeded its time limit",
        ),
    ),
    Signature(
        "preempted",
        "ending",
        ("to preemption", "term_preempt", " preempted", "preemption ", "due to job requeue"),
        r"due to preemption|due to job requeue|TERM_PREEMPT|\b(?:job|pod|node|instance)\b.{0,40}"
        r"\bpreempted\b|received (?:a )?preemption (?:notice|signal)",
        unless=rf"sequence group|request|can happen if|{_HYPOTHETICAL}",
    ),
    Signature(
        "error", "ending", ("cancelled at",), r"\*\*\* (?:JOB|STEP) .* CANCELLED AT .*\*\*\*"
    ),
    # The death of a peer breaks its connections too, so an error of the program outranks these.
    Signature(
        "hardware",
        "symptom",
        ("net/ib", "net/ofi", "ibv_wc_retry_exc_err"),
        r"Got (?:completion|CQE)|completed with error|async fatal event|async .*port error"
        r"|async (?:error )?event ?: .{0,60}(?:error|fatal)|encountered a fatal error"
        r"|IBV_WC_RETRY_EXC_ERR",
        unless=r"NCCL INFO",
    ),
    Signature(
        "error",
        "exception",
        (
            "duplicate gpu detected",
            "while creating shared memory segment",
            "failed to extend /dev/shm",
            "call to ibv_",
            "socketstartconnect",
            "socketpollconnect",
            "no socket interface found",
            "cuda failure",
            "curesult error",
            "op.preamble.length",
        ),
        unless=r"NCCL INFO|retrying|ibv_(?:open_device|query)",
    ),
    Signature(
        "stalled",
        "symptom",
        ("stalled", "no progress", "hang detected", "training hang"),
        r"(?:rank|job|training|role)\b.{0,40}\bstalled\b|no progress (?:for|in) \d|hang detected",
    ),
    Signature(
        "collective_timeout",
        "symptom",
        (
            "collective operation timeout",
            "hccl watchdog thread terminated",
            "ei0002:",
            "ei0002):",
            "ei0006:",
            "ei0006):",
            "fftsplus task timeout",
            "notify register times out",
            "watchdog got stuck",
            "heartbeat monitor timed out",
            "timeout at nccl work",
            "detected by watchdog at work",
            "failed to pass monitoredbarrier",
            "stopped sending heartbeats",
            "rendezvoustimeouterror",
            "collective timeout",
            "a timeout signal from",
            "may be deadlocked",
        ),
        unless=r"aicore|aivec",  # The watchdog also reports a kernel's own fault.
    ),
    Signature("collective_timeout", "symptom", ("507048",), rf"{_ASCEND_CODE}507048"),
    Signature(
        "collective_timeout",
        "symptom",
        ("timed out", "timeout", "deadline_exceeded"),
        r"Timed out waiting \d+ms for (?:send|recv)|Work[NH]CCL.{0,200} before timing out"
        r"|\b[NHR]CCL\b.{0,40}(?:timed out|timeout error|operation timeout)|Socket Timeout"
        r"|Timeout waiting for key|wait timeout after \d+|Timed out initializing process group"
        r"|client socket has timed out"
        r"|Timed out after \d+ seconds waiting for clients|Barrier timed out"
        r"|DEADLINE_EXCEEDED.{0,200}(?:barrier|coordinat|GetKeyValue|RegisterTask)"
        r"|DEADLINE_EXCEEDED: Connect\(\)|JAX distributed service.*DEADLINE_EXCEEDED"
        r"|DeepEP error: .{0,20}timeout"
        r"|heartbeat timeout|Termination timeout for .{0,200}exceeded",
        unless=r"NCCL INFO|heartbeat timeout\W+\d",
    ),
    Signature(
        "error",
        "exception",
        (
            "segmentation fault",
            "fatal python error",
            "terminate called after throwing",
            "memory access fault by gpu",
            "aborting with error : hsa_status",
            "cuda error: ",
            "hip error: ",
            "what(): ",
            "illegal instruction",
            "bus error",
            "aicore exception",
            "aicore error exception",
            "aivec error exception",
            "] check failed: ",
            "failed to initialize the hccp process",
            "can't open file",
            "error: unrecognized arguments",
            "error: the following arguments are required",
            "error while loading shared libraries",
        ),
        unless=r"warn|fall(?:ing)? ?back|skip|optional|not (?:installed|available)",
    ),
    Signature("hardware", "aftermath", ("previous xid",), rf"previous Xid (?:{_HARDWARE_XIDS})\b"),
    Signature(
        "device_oom",
        "aftermath",
        ("ran out of memory",),
        r"Allocator \(.*\) ran out of memory",
        unless=r"this is not a failure",
    ),
    Signature("device_oom", "aftermath", ("raytaskerror(outofmemoryerror)",)),
    Signature("address_in_use", "aftermath", ("address already in use",), r"failed to bind"),
    Signature(
        "error",
        "aftermath",
        ("exitcode", "exit code", "exited with", "return code", "died from signal", "(core dumped"),
        r"failed \(exitcode: -?[1-9]|Exited with exit code [1-9]|exits with return code = -?[1-9]"
        r"|rank \d+ (?:exited with code [1-9]|died from signal)|\(core dumped\)"
        r"|command failed with exit code [1-9]|exitcode +: -?[1-9]\d* \(pid",
    ),
    Signature(
        "error",
        "aftermath",
        ("killed", "srun: error: ", "exited on signal", "bad termination of", "death signal"),
        r"line \d+: +\d+ Killed\b|^Killed$|exited on signal \d"
        r"|srun: error: (?:\S+ tasks? [\d,-]+: |Unable to (?:create|allocate))"
        r"|BAD TERMINATION OF ONE|Received \S+ death signal",
    ),
    Signature("error", "aftermath", ("err99999 unknown",)),
    Signature("error", "exception", ("connection closed by remote peer",), unless=r"NCCL INFO"),
    Signature(
        "error",
        "aftermath",
        (
            "worker exit type: system_error",
            "worker died or was killed",
            "its node has died",
            "it was running on is dead",
            "scheduler is dead",
            "sigquit from a child",
            "has been marked dead",
            "died unexpectedly, shutting down",
            "no available node types can fulfill",
            "no space left on device",
            "[errno 5] input/output error",
            "stale file handle",
            "disk quota exceeded",
        ),
        unless=r"warning",
    ),
    Signature("error", "context", ("(local_rank: ",), r"\brank +: \d+ \(local_rank: "),
    Signature("error", "context", ("time      : ", "root cause (first observed")),
    Signature("error", "aftermath", ("checkpointexception ranks",)),
    # Scripts and libraries mostly go on after these, so anything else explains a failure better.
    Signature(
        "error",
        "aftermath",
        (": command not found", "no module named"),
        unless=r"warn|\binfo\b|fall(?:ing)? ?back|skip|optional|not (?:installed|available)"
        r"|Error: ",
    ),
    Signature("error", "aftermath", ("xid (",), r"NVRM: Xid"),
)

EXCEPTION = Signature(
    "error", "exception", ("traceback (most recent call last)", "error: ", "error): ")
)
"""A Python exception: the line that ends a traceback, or one like it that stands alone."""

FALLOUT = Signature("error", "aftermath", ())
"""An exception that was only caused by the death of another process."""

HARMLESS = Signature("error", "aftermath", ("exception ignored",))
"""An exception that Python ignores, as at exit. Lines with the same text are ignored too."""

FALLOUT_PATTERN = (
    r"ChildFailedError|SignalException|CalledProcessError|ProcessExitedException|KeyboardInterrupt"
    r"|ProcessRaisedException|Connection (?:reset|closed) by|Broken ?pipe|ncclRemoteError"
    r"|remote process exited|communicator was aborted|Actor(?:Died|Unavailable)Error|RayActorError"
    r"|RendezvousConnectionError|failed to recv|killed by signal|DistBackendError'|SystemExit"
    r"|instance of '(?:std::runtime_error|c10::\w+)'|Fatal Python error: Aborted"
)

VAGUE_PATTERN = (
    r"ACL stream synchronize failed(?!, error code)|HCCL error in:|reported as above"
    r"|NCCL [Ee]rror|nccl(?:System|Internal|UnhandledCuda)Error|Some NCCL operations have failed"
    r"|Engine core initialization failed|EngineDeadError|CheckpointException|RayTaskError"
    r"|detected by watchdog at work|(?:dump|timeout) signal|terminate called after throwing"
)
"""Messages that name no cause. Another one, which often follows them, does."""
