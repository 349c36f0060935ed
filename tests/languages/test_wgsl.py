"""WGSL on Mesa's software Vulkan."""

import pytest

from kernelwright import languages, tasks
from kernelwright.core.policy import Policy
from kernelwright.core.record import silent
from kernelwright.languages import building
from kernelwright.mcp_server.agent_state import AgentState

pytestmark = pytest.mark.needs("mesa-vulkan-drivers")
EXAMPLE = languages.find("wgsl").example
TASK = f"import torch\n{languages.EXAMPLE_TASK}\ndef get_inputs():\n    return [torch.randn(9, 33), torch.randn(9, 33)]"


def test_the_example_is_accepted_and_its_constant_is_tuned():
    assert "through Vulkan" in building.toolchain("wgsl") and languages.used_in(EXAMPLE) == "wgsl"
    agent = AgentState(tasks.task_from_source(TASK, "example"), Policy(baselines=("eager",)), "wgsl")
    assert "Accepted" in agent.submit(EXAMPLE.replace("64, 128, 256", "64, 4096"), None, silent)
    assert "GROUP=4096" in agent.tune(600, silent)
    assert "limit" in agent.read(2), "the device refuses so large a workgroup"
    assert "wrong answer" in agent.check(EXAMPLE.replace("i < arrayLength(&out)", "i < 256"), None, silent)
    assert "array<f32> was given a torch.float64" in agent.check(
        EXAMPLE.replace(", a, b,", ", a.double(), b,"), None, silent
    )


def test_the_build_check_quotes_the_fault():
    assert "scale * c[i]" in building.build_error("wgsl", EXAMPLE.replace("scale * b[i]", "scale * c[i]"))
    assert "must be a u32" in building.build_error(
        "wgsl", EXAMPLE.replace("scale: f32", "scale: vec2f").replace("scale *", "scale.x *")
    )


PACKED = '''
kernels = load_wgsl("""
struct Sizes { rows: u32, shift: i32, }
@group(0) @binding(1) var<storage, read_write> out: array<i32>;
@group(0) @binding(0) var<storage> bytes: array<u32>;
@binding(2) @group(0) var<uniform> sizes: Sizes;
@compute @workgroup_size(1) fn widen(@builtin(workgroup_id) id: vec3u) {
    let at = id.y * sizes.rows + id.x;
    out[at] = i32(extractBits(bytes[at / 4], 8 * (at % 4), 8)) + sizes.shift;
}
""")

class ModelNew(Model):
    def forward(self, x):
        out = torch.empty_like(x, dtype=torch.int32)
        kernels.widen((x.shape[1], x.shape[0]), x, out, (x.shape[1], -3))
        return out
'''


def test_bytes_a_struct_and_a_grid_of_two_dimensions():
    task = "import torch\nclass Model(torch.nn.Module):\n    def forward(self, x): return x.int() - 3\n"
    task += "def get_inputs(): return [torch.randint(256, (3, 7), dtype=torch.uint8)]"
    agent = AgentState(tasks.task_from_source(task, "bytes"), Policy(baselines=("eager",)), "wgsl")
    assert agent.check(PACKED, None, silent).startswith("Right")
