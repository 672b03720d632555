"""Yosys: from RTLIL to a netlist of a family's cells."""

from collections.abc import Callable
from pathlib import Path

from convloom.boards.family import Family
from convloom.boards.toolchain.cache import cached
from convloom.boards.toolchain.tools import yosys

_STAGES = {"FLATTEN": "optimizing", "MEMORY_LIBMAP": "mapping memories and gates", "ABC9": "mapping LUTs"}
# To save area, ABC lets every path grow as long as the longest that it sees. So it must see apart the blocks on slower
# clocks, and those with tight loops. These are their names as submodules.
_APART = (
    *("link", "sdram_*", "core", "loader", "checksum", "arbiter"),
    *("controller", "packer", "unpacker", "dma", "datapath", "stepper", "loops"),
)


def synthesize(
    design: str, family: Family, *, portable: bool, wide_luts: bool = True, progress: Callable[[str], None]
) -> Path:
    """Synthesizes the RTLIL `design`, and returns the path of its JSON netlist."""
    script = _script(design, family, portable=portable, wide_luts=wide_luts)

    def follow(line: str) -> None:
        for name, stage in _STAGES.items():
            if f"Executing {name} pass" in line:
                progress(f"Synthesis: {stage}")

    def fill(draft: Path) -> None:
        progress("Synthesis: reading the design")
        (draft / "top.il").write_text(design)
        yosys(script, draft, on_line=follow)

    return cached("synthesis", [design, *script], fill) / "top.json"


def _script(design: str, family: Family, *, portable: bool, wide_luts: bool) -> list[str]:
    synth = family.synth(portable=portable, wide_luts=wide_luts)
    script = [*family.yosys_preamble, "read_rtlil top.il", f"{synth} -run begin:coarse", "proc"]
    if family.lean:
        # No word is used that was read as it was written, so no logic is needed to define it.
        script.append("setparam -set COLLISION_X_MASK 1 t:$memrd_v2")
    # Yosys merges equal registers unless their cells are kept, and Amaranth can only mark their wires.
    script.append("setattr -set keep 1 a:keep w:* %i %ci*:+[Q] t:$*dff %i")
    modules_apart = [f"*.{name}" for name in _APART if f".{name.rstrip('*')}" in design]
    if modules_apart and not family.lean:  # with no name, the command would take all modules
        script.append(f"setattr -mod -set keep_hierarchy 1 {' '.join(modules_apart)}")
    script.append("flatten -noscopeinfo")
    if family.before_flip_flops:
        script += [f"{synth} -run coarse:map_ffs", *family.before_flip_flops, f"{synth} -run map_ffs:check"]
    else:
        script.append(f"{synth} -run coarse:check")
    script += [
        "setattr -mod -unset keep_hierarchy",
        "flatten -noscopeinfo",
        # In place of `autoname`: a path's two ends are all that a timing report needs named.
        "opt_clean -purge",
        f"rename -wire -suffix _ff t:{family.flip_flops}",
        "stat",
        "check -assert",
        "blackbox =A:whitebox",
        "write_json top.json",
    ]
    return script
