"""The kernels build for processors that are not here."""

import re

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from scatterops._kernels.cpu import compiler, launching, tiling

from .specialisations import call_every_kernel, launches_on_cuda, stop_replaying


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "instruction"),
    [
        ("aarch64-unknown-linux-gnu", "generic", "+neon", "prfm"),
        ("arm64-apple-darwin", "apple-m1", "+neon", "prfm"),
        ("x86_64-apple-darwin", "haswell", "+avx2,+f16c", "ymm"),
        ("x86_64-pc-windows-msvc", "skylake-avx512", "+avx512bw,+f16c", "zmm"),
    ],
)
def test_the_cpu_kernels_build_for(monkeypatch, triple, cpu, features, instruction):
    launches, compiled = set(), launching.compiled
    monkeypatch.setattr(launching, "compiled", lambda *key: (launches.add(key), compiled(*key))[1])
    monkeypatch.setattr(tiling, "vector_bytes", lambda: 64 if "avx512" in features else 32)
    stop_replaying(monkeypatch)
    call_every_kernel()
    module = ir.Module()
    for number, key in enumerate(launches):
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.IntType(64)]), f"kernel{number}")
        builder = ir.IRBuilder(function.append_basic_block())
        compiler.emit_kernel(builder, function.args[0], *key, compiler.Processor(triple, cpu, features))
        builder.ret_void()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    parsed = llvm.parse_assembly(str(module))
    parsed.triple = triple
    parsed.verify()
    assembly = llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=1).emit_assembly(parsed)
    assert instruction in assembly
    assert "hfsf" not in assembly  # a call of a float16 routine
    # AVX2's masked store is slow on AMD. What is on the stack here is in registers once it is optimised.
    assert not re.findall(r"maskmov(?!.*%rsp).*", assembly)


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (9, 0), (10, 0), (12, 0)])
def test_the_cuda_kernels_build_for(monkeypatch, capability):
    pytest.importorskip("numba_cuda")
    from scatterops._kernels.cuda import compiler

    plan, toolkit = compiler.plan_for(capability, (99, 0))
    if plan.capability != capability:
        pytest.skip(f"CUDA {toolkit} is older than this architecture")
    launches = launches_on_cuda(monkeypatch)
    assert {"reduce_segments", "add_edges", "rank_edges", "move_by_digit", "map_edges"} < {
        kernel.__name__ for kernel, *_ in launches
    }
    # One specialisation of each kernel, and every one of the main traversal.
    for kernel, signature, words in {
        launch[: 1 + (launch[0].__name__ == "reduce_segments")]: launch for launch in launches
    }.values():
        _, ptx = compiler.compile_ptx(kernel, signature, words, capability)
        assert ".target sm_{}{}".format(*capability) in ptx
        assert compiler.assemble(ptx, capability)


@pytest.fixture
def toolchain():
    pytest.importorskip("numba_cuda")
    from scatterops._kernels.cuda import toolchain

    return toolchain


OLD, NEW = [(5, 0), (7, 5), (8, 0), (8, 6), (9, 0)], [(7, 5), (9, 0), (10, 0), (12, 0)]


@pytest.mark.parametrize(
    ("gpu", "driver", "toolkit", "supported", "plan"),
    [
        ((9, 0), (12, 0), (12, 9), OLD, ((9, 0), True)),  # a newer minor version than the driver's
        ((9, 0), (13, 1), (12, 4), OLD, ((9, 0), True)),
        ((8, 9), (12, 4), (12, 4), OLD, ((8, 0), True)),
        ((12, 0), (12, 8), (12, 4), OLD, ((9, 0), False)),  # a GPU that the toolkit does not know
        ((15, 2), (17, 0), (13, 0), NEW, ((12, 0), False)),
    ],
)
def test_what_is_built_for_a_gpu(toolchain, gpu, driver, toolkit, supported, plan):
    assert toolchain.choose_plan(gpu, driver, toolkit, supported) == plan


@pytest.mark.parametrize(
    ("gpu", "driver", "toolkit", "supported", "message"),
    [
        ((9, 0), (12, 8), (13, 0), NEW, r"13\.0 .* 12\.8: update the driver, or pip install 'numba-cuda\[cu12\]'"),
        ((7, 0), (13, 0), (13, 0), NEW, r"7\.0 .* 13\.0 needs 7\.5 .*cu12"),
        ((6, 1), (12, 4), (12, 4), OLD, r"6\.1 .* 7\.0"),
    ],
)
def test_a_mismatch_names_both_versions_and_the_fix(toolchain, gpu, driver, toolkit, supported, message):
    with pytest.raises(RuntimeError, match=message):
        toolchain.choose_plan(gpu, driver, toolkit, supported)


def test_a_missing_compiler_library_is_named(toolchain, monkeypatch):
    from scatterops._kernels.cuda import compiler

    def load(name):
        if name == "nvvm":
            raise compiler.pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(compiler.pathfinder, "load_nvidia_dynamic_lib", load)
    with pytest.raises(RuntimeError, match=r"13\.1 .* nvvm .*cu13"):
        compiler.plan_for.__wrapped__((9, 0), (13, 1))


def test_a_linker_older_than_the_compiler_is_given_a_version_that_it_knows(toolchain):
    from scatterops._kernels.cuda import compiler

    ptx = ".version 99.9\n.target sm_80\n.address_size 64\n.visible .entry nothing() { ret; }\n"
    assert compiler.assemble(ptx, (8, 0))
