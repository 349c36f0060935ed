"""The tools that a coding agent sees."""

import os
import threading
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import anyio.from_thread
import anyio.to_thread
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

from kernelwright import tasks
from kernelwright.api.options import policy_from
from kernelwright.core.errors import KernelwrightError, UsageError
from kernelwright.core.policy import Policy
from kernelwright.core.record import Progress
from kernelwright.mcp_server.agent_state import AgentState
from kernelwright.search.llm.assembly import is_patch
from kernelwright.toolchain import sandbox, workers

INSTRUCTIONS = """\
Makes a PyTorch module faster with kernels that you write and a referee checks. Call describe_task for the rules, then
compile_task for the result to beat and its steps. A candidate is a whole ModelNew, or a patch that rewrites the PyTorch
code, replaces some steps or changes their schedules. Use read_compiler to see why the compiler did as it did, check to
find mistakes quickly, submit for a verdict, profile to find what is slow, and tune to search constants. End with
export. A verdict takes from a few seconds to a minute, and any call can be cancelled."""

Seconds = Annotated[float, Field(ge=0, le=3600)]


async def _in_thread(context: Context, work: Callable[[Progress], str]) -> str:
    """Each step is reported, which keeps a client's time-out at bay. A cancelled call ends its workers at once."""
    steps, latest = 0, ""

    def progress(line: str) -> None:
        nonlocal steps, latest
        anyio.from_thread.check_cancelled()
        if line != latest:
            anyio.from_thread.run(context.report_progress, (steps := steps + 1), None, latest := line)

    def run() -> str:
        workers.while_idle.set(anyio.from_thread.check_cancelled)
        return work(progress)

    try:
        return await anyio.to_thread.run_sync(run)
    except KernelwrightError as error:
        raise ToolError(str(error)) from None


def _path(name: str) -> Path:
    if not name or "\0" in name:
        raise UsageError(f"{name!r} is not a path", "Give an absolute one.")
    return Path(os.path.expanduser(name)).absolute()


def _candidate(code: str | None, path: str | None) -> str:
    """Its text can be read back, so no other kind of file is taken."""
    if bool(code) == bool(path):
        raise UsageError("Give either `code` or `path`")
    source = code or tasks.read_candidate(_path(path or "")).source
    if path and "ModelNew" not in source and not is_patch(source):
        raise UsageError(f"{path} defines no ModelNew, and is no patch", "Give the path of a candidate.")
    return source


def build_server(access: Policy | None = None) -> MCPServer:
    """`access` has the user's `allow_read` and `allow_unconfined`. No tool can change them."""
    allowed = {"allow_read": access.allow_read, "allow_unconfined": access.allow_unconfined} if access else {}
    server = MCPServer(
        "kernelwright", instructions=INSTRUCTIONS, version=metadata.version("kernelwright"), log_level="WARNING"
    )
    tool = server.tool(structured_output=False)
    states: dict[str, AgentState] = {}
    opening = threading.Lock()

    def state_of(task_id: str) -> AgentState:
        if task_id not in states:
            raise UsageError(f"No task with the id {task_id!r} is open", "Call describe_task first.")
        return states[task_id]

    @tool
    async def describe_task(
        path: str,
        context: Context,
        device: str | None = None,
        language: str | None = None,
        dtype: str | None = None,
        sizes: dict[str, Any] | None = None,
        allow_tf32: bool = False,
        train: bool = False,
        backward: bool = False,
        dynamic: tuple[str, ...] = (),
        baselines: tuple[str, ...] = ("eager", "compile"),
    ) -> str:
        """Open a task: a Python file with `class Model(nn.Module)`, `get_inputs()` and maybe `get_init_inputs()`.

        Gives its task_id, the rules for a candidate, an example, the tensors' shapes and the device's facts. `device`
        is cpu or cuda[:N]. `language` is triton, cuda, cpp, wgsl or the like. `sizes` changes module-level values.
        `backward` adds gradients. `dynamic` names sizes that vary: module-level names, or ARGUMENT:DIMENSION.
        """

        def work(progress: Progress) -> str:
            task = tasks.read_task(_path(path), sizes)
            options = {"dtype": dtype, "allow_tf32": allow_tf32, "train": train, "baselines": baselines}
            options |= {"backward": backward, "dynamic": dynamic}
            policy = policy_from(None, device, options | allowed).for_untrusted_code()
            sandbox.require_isolation(policy.allow_unconfined)
            with opening:
                if (task_id := AgentState.id_of(task, policy, language)) not in states:
                    states[task_id] = AgentState(task, policy, language)
            return states[task_id].describe()

        return await _in_thread(context, work)

    @tool
    async def compile_task(task_id: str, context: Context, budget_s: Seconds = 30) -> str:
        """Run the fusion compiler: the time to beat, its steps with their times, and how to patch them."""
        return await _in_thread(context, lambda progress: state_of(task_id).compile(budget_s, progress))

    @tool
    async def read_compiler(task_id: str, names: list[str], context: Context, number: int | None = None) -> str:
        """Show steps or stages of the compiler's result, or with `number` of a patch's.

        A step's name gives what it computes, its code and its schedule's knobs. The stages are traced, lowered, passes
        (why each ran or not), templates (each matmul's or convolution's families), fusion (why tensors are stored and
        kernels not merged) and program.
        """
        return await _in_thread(context, lambda progress: state_of(task_id).show(names, number, progress))

    @tool
    async def check(
        task_id: str, context: Context, code: str | None = None, path: str | None = None, parent: int | None = None
    ) -> str:
        """Build a candidate and run it once, on the task's own inputs. It is given as to submit, and is not kept."""
        return await _in_thread(
            context, lambda progress: state_of(task_id).check(_candidate(code, path), parent, progress)
        )

    @tool
    async def submit(
        task_id: str, context: Context, code: str | None = None, path: str | None = None, parent: int | None = None
    ) -> str:
        """Build, check and time a candidate or a patch, and give its number and verdict.

        Give the Python file as `code`, or its `path`. With `parent`, a candidate's number, `code` may be edits to it:
        <<<<<<< SEARCH
        lines that occur exactly once
        =======
        new lines
        >>>>>>> REPLACE
        """
        return await _in_thread(
            context, lambda progress: state_of(task_id).submit(_candidate(code, path), parent, progress)
        )

    @tool
    async def tune(task_id: str, context: Context, budget_s: Seconds = 60) -> str:
        """Search the constants that the fastest candidates mark, as in `TILE = 64  # tune: 32, 64, 128`."""
        return await _in_thread(context, lambda progress: state_of(task_id).tune(budget_s, progress))

    @tool
    async def read_candidate(task_id: str, number: int, context: Context) -> str:
        """A candidate's verdict and code."""
        return await _in_thread(context, lambda progress: state_of(task_id).read(number))

    @tool
    async def profile(task_id: str, context: Context, number: int | None = None) -> str:
        """Where an accepted candidate's time goes, and how far the hardware's limit is. With no number, PyTorch's."""
        return await _in_thread(context, lambda progress: state_of(task_id).profile(number, progress))

    @tool
    async def list_best(task_id: str, context: Context, count: Annotated[int, Field(ge=1)] = 10) -> str:
        """The fastest accepted candidates so far."""
        return await _in_thread(context, lambda progress: state_of(task_id).listing(count))

    @tool
    async def export(task_id: str, folder: str, context: Context) -> str:
        """Confirm the fastest against every baseline, and write model_new.py and its reports to a folder."""
        return await _in_thread(context, lambda progress: state_of(task_id).export(_path(folder), progress))

    return server
