"""Compile a JAX function for an H100 on a machine without a GPU, and count what would run.

It needs the CUDA plugin of JAX (the `cuda` extra), and a process in which `configure_jax` has run.

The counts are for the common path: a loop of unknown length runs once, and a conditional takes the
branch with the lowest launch count. Traffic is the bytes that each kernel reads and writes, without
caches. The modelled time adds XLA's estimate for each kernel to an assumed cost for each launch and
host sync. It is not a measurement, and the model cannot detect register spills or low occupancy.
"""

import importlib.util
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

H100_TARGET = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  driver_version: "13.0.0" runtime_version: "13.0.0"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
"""
BYTES_PER_MICROSECOND = 3.0e6  # a device-to-device copy, counting reads and writes
LAUNCH_MICROSECONDS = 2
HOST_SYNC_MICROSECONDS = 15

# These opcodes and custom calls launch no kernel.
_FREE_OPCODES = {
    "add-dependency",
    "after-all",
    "bitcast",
    "constant",
    "get-tuple-element",
    "opt-barrier",
    "parameter",
    "tuple",
}
_FREE_CUSTOM_CALLS = {"AllocateBuffer", "CreateBuffer"}
_SLICE_OPCODES = {"slice", "dynamic-slice", "gather"}
_INSTRUCTION_PATTERN = re.compile(r"\s+(?:ROOT )?%([\w.-]+) = (.*?) ([\w-]+)\((.*?)\)(?:, (.*))?$")


class Instruction(NamedTuple):
    name: str
    byte_count: int  # of its result
    opcode: str
    operands: list[str]
    attributes: str


type Computation = dict[str, Instruction]


class Kernel(NamedTuple):
    name: str
    launch_count: int
    traffic_bytes: int  # over all its launches
    microseconds: float  # modelled, over all its launches


@dataclass
class CostReport:
    """The costs of the common path of one program."""

    kernels: list[Kernel] = field(default_factory=list)
    host_sync_count: int = 0  # 1 for each conditional, and 2 for each loop of unknown length
    io_bytes: int = 0  # of the arguments and results
    compile_seconds: float = 0

    @property
    def launch_count(self) -> int:
        return sum(kernel.launch_count for kernel in self.kernels)

    @property
    def traffic_ratio(self) -> float:
        """The bytes that the kernels read and write, over `io_bytes`."""
        return sum(kernel.traffic_bytes for kernel in self.kernels) / self.io_bytes

    @property
    def modelled_microseconds(self) -> float:
        kernel_microseconds = sum(kernel.microseconds for kernel in self.kernels)
        return kernel_microseconds + HOST_SYNC_MICROSECONDS * self.host_sync_count

    @property
    def bandwidth_share(self) -> float:
        """The time to read the arguments and write the results once, over the modelled time."""
        return self.io_bytes / BYTES_PER_MICROSECOND / self.modelled_microseconds

    def format_slowest_kernels(self, kernel_count: int = 10) -> str:
        """Return a line for each of the `kernel_count` kernels with the longest modelled time."""
        kernels = sorted(self.kernels, key=lambda kernel: -kernel.microseconds)[:kernel_count]
        return "\n".join(
            f"{kernel.microseconds:8.0f} us {kernel.traffic_bytes / self.io_bytes:6.2f}x "
            f"{kernel.launch_count:5d} launches  {kernel.name}"
            for kernel in kernels
        )


def count_bytes(shape: str) -> int:
    """Return the size of an HLO array or tuple shape, such as `(f32[8,3], pred[8])`."""
    return sum(
        max(int(bits or 8) // 8, 1) * math.prod(int(size) for size in sizes.split(",") if size)
        for bits, sizes in re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shape)
    )


def parse_hlo(text: str) -> dict[str, Computation]:
    """Return the computations by name. The entry computation is named "ENTRY"."""
    computations: dict[str, Computation] = {}
    instructions: Computation = {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%([\w.-]+) .*\{$", line):
            instructions = computations["ENTRY" if header[1] else header[2]] = {}
        elif match := _INSTRUCTION_PATTERN.match(line):
            name, shape, opcode, operand_list, attributes = match.groups("")
            operands = re.findall(r"%([\w.-]+)", operand_list)
            instructions[name] = Instruction(name, count_bytes(shape), opcode, operands, attributes)
    return computations


def count_fusion_traffic(fusion: Instruction, body: Computation) -> int:
    """Return the bytes moved by `fusion`, which may read slices or update an operand in place."""

    def count_read_bytes(source: Instruction) -> int:
        byte_count = 0
        for user in (i for i in body.values() if source.name in i.operands):
            is_first_operand = user.operands[0] == source.name
            if user.opcode == "bitcast":
                byte_count += count_read_bytes(user)
            elif is_first_operand and user.opcode in _SLICE_OPCODES:
                byte_count += user.byte_count
            elif not (is_first_operand and user.opcode == "dynamic-update-slice"):
                byte_count += source.byte_count
        return min(byte_count, source.byte_count)

    read_bytes = sum(count_read_bytes(i) for i in body.values() if i.opcode == "parameter")
    updates = [i for i in body.values() if i.opcode == "dynamic-update-slice"]
    unmodified_bytes = sum(i.byte_count - body[i.operands[1]].byte_count for i in updates)
    return read_bytes + max(fusion.byte_count - unmodified_bytes, 0)


def trace_common_path(
    computations: dict[str, Computation], name: str = "ENTRY", repeat_count: int = 1
) -> CostReport:
    """Return the kernels and host syncs of `repeat_count` runs of the computation `name`."""
    report, instructions = CostReport(), computations[name]

    def add_report(callee_report: CostReport) -> None:
        report.kernels += callee_report.kernels
        report.host_sync_count += callee_report.host_sync_count

    def add_kernel(label: str, traffic_bytes: int, attributes: str) -> None:
        estimate = re.search(r'"exec_time_us":([\d.e+-]+)', attributes)
        microseconds = LAUNCH_MICROSECONDS + max(
            float(estimate[1]) if estimate else 0, traffic_bytes / BYTES_PER_MICROSECOND
        )
        report.kernels.append(
            Kernel(label, repeat_count, traffic_bytes * repeat_count, microseconds * repeat_count)
        )

    for instruction in instructions.values():
        opcode, attributes = instruction.opcode, instruction.attributes
        callees = dict(re.findall(r"(\w+)=%([\w.-]+)", attributes))
        if opcode == "while":
            trip_count = re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes)
            report.host_sync_count += 0 if trip_count else 2 * repeat_count
            iteration_count = repeat_count * (int(trip_count[1]) if trip_count else 1)
            add_report(trace_common_path(computations, callees["body"], iteration_count))
        elif opcode == "conditional":
            if branch_list := re.search(r"branch_computations=\{(.*?)\}", attributes):
                branches = re.findall(r"%([\w.-]+)", branch_list[1])
            else:
                branches = [callees["true_computation"], callees["false_computation"]]
            report.host_sync_count += repeat_count
            reports = (trace_common_path(computations, name, repeat_count) for name in branches)
            add_report(min(reports, key=lambda branch_report: branch_report.launch_count))
        elif opcode == "call":
            add_report(trace_common_path(computations, callees["to_apply"], repeat_count))
        elif opcode == "fusion":
            traffic_bytes = count_fusion_traffic(instruction, computations[callees["calls"]])
            add_kernel(instruction.name, traffic_bytes, attributes)
        elif opcode not in _FREE_OPCODES and not opcode.endswith("-done"):
            target = re.search(r'custom_call_target="(.*?)"', attributes)
            if target and target[1] in _FREE_CUSTOM_CALLS:
                continue
            read_bytes = sum(instructions[operand].byte_count for operand in instruction.operands)
            label = f"library {target[1]}" if target else instruction.name
            add_kernel(label, read_bytes + instruction.byte_count, attributes)
    return report


def has_cuda_plugin() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def configure_jax() -> None:
    """Prepare this process for `estimate_costs`. Call it before JAX initializes a backend."""
    # Without a GPU, the plugin registers its compiler only if CUDA is not a requested platform.
    jax.config.update("jax_platforms", "cpu")
    # An executable cannot be loaded from the persistent cache without its device.
    jax.config.update("jax_enable_compilation_cache", False)


def estimate_costs(function: Callable[..., Any], *arguments: jax.ShapeDtypeStruct) -> CostReport:
    """Compile `function` for an H100, and count its launches, host syncs and memory traffic."""
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=H100_TARGET, topology="1x1x1"
    )
    sharding = jax.sharding.make_single_device_sharding(topology.devices[0])
    specs = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding) for a in arguments]
    start = time.perf_counter()
    lowered = jax.jit(function).lower(*specs)
    hlo = lowered.compile({"xla_gpu_collect_cost_model_stats": True}).as_text()
    report = trace_common_path(parse_hlo(hlo))
    report.compile_seconds = time.perf_counter() - start
    leaves = jax.tree.leaves((specs, lowered.out_info))
    report.io_bytes = sum(math.prod(a.shape) * np.dtype(a.dtype).itemsize for a in leaves)
    return report
