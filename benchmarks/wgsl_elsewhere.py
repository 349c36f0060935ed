"""Runs a WGSL result where the referee cannot: in a browser, or on this machine's fastest WebGPU adapter.

    python benchmarks/wgsl_elsewhere.py browser|device [TASK RESULT]

The result runs with your rights. With no files, it is the language's example.
"""

import base64
import itertools
import json
import os
import queue
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
import wgpu

from kernelwright import languages, tasks
from kernelwright.compiler.api import run_source
from kernelwright.core.policy import Policy
from kernelwright.languages.loaders import wgsl
from kernelwright.search.llm import constants

EXAMPLE_TASK = f"import torch\n{languages.EXAMPLE_TASK}\ndef get_inputs(): return list(torch.randn(2, 1024, 1031))"
PAGE = """<!doctype html><script type="module">
const report = (answer) => fetch("/", {method: "POST", body: JSON.stringify(answer)});
try {
  const adapter = await navigator.gpu.requestAdapter();
  const requiredFeatures = [...adapter.features].filter((x) => x == "shader-f16");
  const device = await adapter.requestDevice({requiredFeatures});
  const outputs = [];
  device.pushErrorScope("validation");
  for (const launch of await (await fetch("/launches")).json()) {
    const buffers = launch.bindings.map(({kind, data}) => {
      const bytes = Uint8Array.from(atob(data), (x) => x.charCodeAt(0));
      const usage = kind == "uniform" ? GPUBufferUsage.UNIFORM : GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC;
      const buffer = device.createBuffer({size: Math.ceil(bytes.length / 4) * 4, usage, mappedAtCreation: true});
      new Uint8Array(buffer.getMappedRange()).set(bytes);
      buffer.unmap();
      return buffer;
    });
    const layout = device.createBindGroupLayout({entries: launch.bindings.map(
      ({at, kind}) => ({binding: at, visibility: GPUShaderStage.COMPUTE, buffer: {type: kind}}))});
    const encoder = device.createCommandEncoder(), pass = encoder.beginComputePass();
    pass.setPipeline(device.createComputePipeline({
      layout: device.createPipelineLayout({bindGroupLayouts: [layout]}),
      compute: {module: device.createShaderModule({code: launch.source}), entryPoint: launch.name}}));
    pass.setBindGroup(0, device.createBindGroup({layout, entries: launch.bindings.map(
      ({at}, i) => ({binding: at, resource: {buffer: buffers[i]}}))}));
    pass.dispatchWorkgroups(...launch.workgroups);
    pass.end();
    const copies = buffers.filter((_, i) => launch.bindings[i].kind == "storage").map((buffer) => {
      const copy = device.createBuffer({size: buffer.size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST});
      encoder.copyBufferToBuffer(buffer, 0, copy, 0, buffer.size);
      return copy;
    });
    device.queue.submit([encoder.finish()]);
    for (const copy of copies) {
      await copy.mapAsync(GPUMapMode.READ);
      outputs.push(btoa(Array.from(new Uint8Array(copy.getMappedRange()), (x) => String.fromCharCode(x)).join("")));
    }
  }
  const error = await device.popErrorScope();
  await report({outputs, error: error?.message, adapter: `${adapter.info.vendor} ${adapter.info.architecture}`});
} catch (error) {
  await report({error: String(error)});
}
</script>"""


def recorded(task, source):
    """The launches of one call, with what each was given and what it wrote. The call must agree with eager."""
    launches, loaded = [], tasks.load(task, Policy())

    def load_wgsl(text):
        kernels = wgsl.load_wgsl(text)
        bindings = wgsl._wgsl_bindings(re.sub(r"(?s)//[^\n]*|/\*.*?\*/", " ", text))

        def make(name):
            def launch(workgroups, *args):
                pairs = list(zip(bindings, args, strict=True))
                given = [{"at": x[0], "kind": x[2], "data": bytes(wgsl._wgsl_bytes(x, y))} for x, y in pairs]
                found(workgroups, *args)
                written = [(bytes(wgsl._wgsl_bytes(x, y)), y.dtype) for x, y in pairs if x[2] == "storage"]
                grid = [workgroups] if isinstance(workgroups, int) else list(workgroups)
                launches.append(({"source": text, "name": name, "workgroups": grid, "bindings": given}, written))

            return launch if callable(found := getattr(kernels, name)) else found

        return wgsl._Kernels(make)

    sys.modules["_recording"] = type(sys)("_recording")
    sys.modules["_recording"].load_wgsl = load_wgsl
    source = "from _recording import load_wgsl\n" + source.replace("def load_wgsl(", "def _unused(")
    model, (args, kwargs) = loaded.construct(run_source(source)["ModelNew"], 0), loaded.inputs(0)
    with torch.no_grad():
        torch.testing.assert_close(model(*args, **kwargs), loaded.reference(0)(*args, **kwargs), rtol=1e-3, atol=1e-4)
    if not launches:
        raise SystemExit("The result launched no WGSL kernel.")
    return launches


def in_browser(launches):
    answers = queue.Queue()
    text = json.dumps([each for each, _ in launches], default=lambda data: base64.b64encode(data).decode())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write((text if self.path == "/launches" else PAGE).encode())

        def do_POST(self):
            answers.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *args):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    if not (browser := next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)):
        raise SystemExit("Install Chromium.")
    flags = ["--headless", "--enable-unsafe-webgpu", "--enable-unsafe-swiftshader", "--disable-quic", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--no-proxy-server", "--no-first-run"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", *["--no-sandbox"] * (os.geteuid() == 0)]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [browser, *flags, f"--user-data-dir={profile}", f"http://127.0.0.1:{server.server_port}/"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                answer = answers.get(timeout=300)
            finally:
                process.terminate()
    if answer.get("error"):
        raise SystemExit(f"The browser says: {answer['error']}")
    expected = [each for _, written in launches for each in written]
    for output, (data, dtype) in zip(answer["outputs"], expected, strict=True):
        theirs, ours = (
            torch.frombuffer(bytearray(x[: len(data)]), dtype=dtype) for x in (base64.b64decode(output), data)
        )
        torch.testing.assert_close(theirs, ours, equal_nan=True)
    version = subprocess.run([browser, "--version"], capture_output=True, text=True).stdout.strip()
    print(f"{version}, on {answer['adapter']}: the outputs of {len(launches)} launches agree with wgpu's.")


def device_ms(launch):
    """The median of 20, between the device's own timestamps and without copies."""
    device, use = wgsl._wgpu_device(), wgpu.BufferUsage
    entries, bound = [], []
    for each in launch["bindings"]:
        usage = use.UNIFORM if each["kind"] == "uniform" else use.STORAGE
        buffer = device.create_buffer_with_data(data=each["data"], usage=usage)
        entries.append(
            {"binding": each["at"], "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": each["kind"]}}
        )
        bound.append({"binding": each["at"], "resource": {"buffer": buffer}})
    layout = device.create_bind_group_layout(entries=entries)
    pipeline = device.create_compute_pipeline(
        layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
        compute={"module": device.create_shader_module(code=launch["source"]), "entry_point": launch["name"]},
    )
    stamps = device.create_query_set(type="timestamp", count=40)
    resolved, encoder = (
        device.create_buffer(size=320, usage=use.QUERY_RESOLVE | use.COPY_SRC),
        device.create_command_encoder(),
    )
    for at in range(0, 40, 2):
        marks = {"query_set": stamps, "beginning_of_pass_write_index": at, "end_of_pass_write_index": at + 1}
        work = encoder.begin_compute_pass(timestamp_writes=marks)
        work.set_pipeline(pipeline)
        work.set_bind_group(0, device.create_bind_group(layout=layout, entries=bound))
        work.dispatch_workgroups(*launch["workgroups"])
        work.end()
    encoder.resolve_query_set(stamps, 0, 40, resolved, 0)
    device.queue.submit([encoder.finish()])
    ticks = device.queue.read_buffer(resolved).cast("Q")
    return statistics.median(end - start for start, end in zip(ticks[::2], ticks[1::2], strict=True)) / 1e6


def on_device(task, source):
    info, waiting, seen = wgsl._wgpu_device().adapter.info, [source], {source}
    print(f"{info['device']}, through {info['backend_type']}. A tick is taken for 1 ns, as on NVIDIA's and Mesa's.")
    for code in itertools.islice(waiting, 64):
        waiting += [each for each in constants.neighbours(code) if each not in seen]
        seen.update(waiting)
        try:
            outcome = f"{sum(device_ms(each) for each, _ in recorded(task, code)):.4f} ms"
        except (AssertionError, RuntimeError, wgpu.GPUError) as error:
            outcome = " ".join(str(error).split())[:200]
        print(f"{constants.setting_of(code) or 'No constants'}: {outcome}")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 4) or sys.argv[1] not in ("browser", "device"):
        raise SystemExit(__doc__)
    if sys.argv[2:]:
        task, source = tasks.read_task(sys.argv[2]), tasks.read_candidate(sys.argv[3]).source
    else:
        task, source = (
            tasks.task_from_source(EXAMPLE_TASK, "example"),
            EXAMPLE_TASK + "\n" + languages.find("wgsl").example,
        )
    in_browser(recorded(task, source)) if sys.argv[1] == "browser" else on_device(task, source)
