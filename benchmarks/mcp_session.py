"""Takes a task past the compiler's best through the MCP server, with the SDK's own client, and prints the session.

python benchmarks/mcp_session.py [TASK CANDIDATE]
"""

import os
import sys
import tempfile
from pathlib import Path

import anyio
from mcp import Client, StdioServerParameters

HERE = Path(__file__).absolute().parent / "routing"


async def session(folder: str, task: str = f"{HERE}/task.py", candidate: str = f"{HERE}/kernel.py") -> None:
    environment = os.environ | {"KERNELWRIGHT_CACHE": f"{folder}/cache"}
    server = StdioServerParameters(command=sys.executable, args=["-m", "kernelwright", "mcp"], env=environment)
    async with Client(server) as client:

        async def call(tool: str, **arguments: object) -> str:
            result = await client.call_tool(tool, arguments)
            print(f"\n>>> {tool}\n{result.content[0].text}", flush=True)
            if result.is_error:
                raise SystemExit(1)
            return result.content[0].text

        task_id = (await call("describe_task", path=task, device="cpu")).split()[1]
        await call("compile_task", task_id=task_id)
        await call("profile", task_id=task_id)
        verdict = await call("submit", task_id=task_id, path=candidate)
        await call("profile", task_id=task_id, number=int(verdict.split()[1].rstrip(".")))
        await call("tune", task_id=task_id)
        await call("export", task_id=task_id, folder=f"{folder}/fast")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        anyio.run(session, scratch, *sys.argv[1:])
