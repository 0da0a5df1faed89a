"""Compiles a Relax module. What has no kernel of ours is fused by TVM, and then vectorized and made parallel here."""

import math
from contextlib import suppress
from typing import Any

import tvm
from tvm import relax, s_tir, topi
from tvm.relax.backend.cpu_generic import pipeline

from workbench.targets.tvm.kernels.cpu import Cpu, divisor

MIN_PARALLEL_SIZE = 8192
GELU_SCALE = math.sqrt(2 / math.pi)
POLYNOMIALS = {
    "relax.nn.gelu": lambda x: x * (topi.fast_erf(x * math.sqrt(0.5)) * 0.5 + 0.5),
    "relax.nn.gelu_tanh": lambda x: x * (topi.fast_tanh((x + x * x * x * 0.044715) * GELU_SCALE) * 0.5 + 0.5),
    "relax.nn.silu": lambda x: x * (topi.fast_tanh(x * 0.5) * 0.5 + 0.5),
    "relax.erf": topi.fast_erf,
    "relax.tanh": topi.fast_tanh,
}
"""Polynomial activations, which vectorize. TVM's own are no more exact, and call the C library for each value."""


def compile_for(cpu: Cpu, module: Any) -> Any:
    def legalizer(name: str) -> Any:
        hint = name.rpartition(".")[2]
        return lambda builder, call: builder.call_te(POLYNOMIALS[name], call.args[0], primfunc_name_hint=hint)

    rules = {name: legalizer(name) for name in POLYNOMIALS}
    transform = relax.transform
    target = cpu.target
    passes = [
        *pipeline.library_dispatch_passes(target),
        transform.LegalizeOps(rules, skip_ops=["relax.reshape"]),  # which then stays a view, and copies nothing
        transform.AnnotateTIROpPattern(),
        transform.FuseOps(),
        transform.FuseTIR(),
        transform.DeadCodeElimination(),
        tvm.tirx.transform.prim_func_pass(lambda function, *_: scheduled(function), opt_level=0),
        *pipeline.dataflow_lower_passes(target)[1:],
        *pipeline.finalize_passes(target),
    ]
    with target:
        return tvm.compile(module, target, relax_pipeline=tvm.transform.Sequential(passes))


def scheduled(function: Any) -> Any:
    """Return the function with elementwise steps in one loop nest: outer loops parallel, innermost vectorized."""
    if not isinstance(function.body, s_tir.SBlockRealize) or function.body.block.name_hint != "root":
        return function  # written as plain loops, like our kernels and TVM's scans
    schedule = s_tir.Schedule(function)
    root = schedule.get_sblock("root")
    for block in schedule.get_child_blocks(root):
        if schedule.get_consumers(block):
            with suppress(s_tir.ScheduleError):  # a reduction cannot be inlined
                schedule.compute_inline(block)
    for block in schedule.get_child_blocks(root):
        with suppress(s_tir.ScheduleError):  # a scan or a scatter keeps its order
            _parallelize(schedule, block)
    return schedule.mod["main"].without_attr("global_symbol")


def _parallelize(schedule: Any, block: Any) -> None:
    loops = schedule.get_loops(block)
    kinds = [axis.iter_type for axis in schedule.get(block).iter_vars]
    sizes: list[Any] = [getattr(schedule.get(loop).extent, "value", None) for loop in loops]
    if not loops or len(loops) != len(kinds) or None in sizes:
        return
    outer = [loop for loop, kind in zip(loops, kinds, strict=True) if kind == tvm.tirx.IterVar.DataPar]
    if len(outer) == len(loops):
        schedule.vectorize(schedule.split(outer.pop(), [None, divisor(sizes[-1])])[1])
    if outer and math.prod(sizes) >= MIN_PARALLEL_SIZE:
        schedule.parallel(schedule.fuse(*outer))
