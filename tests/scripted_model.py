"""A server on loopback that speaks OpenAI's and Anthropic's protocols, and answers from a script."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ROW_MAXIMA = """\
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x.sort(1).values[:, -1].clone()

def get_inputs():
    return [torch.randn(24, 2000)]
"""
"""A task that a written kernel wins by so much that a busy machine cannot hide it."""

KERNEL = '''\
kernels = load_cpp("""
extern "C" void maxima(const float* x, float* out, long rows, long width) {
    for (long row = 0; row < rows; row++, x += width) {
        float most = x[0];
        for (long at = 1; at < width; at++) most = x[at] > most || x[at] != x[at] ? x[at] : most;
        out[row] = most;
    }
}
""")

class ModelNew(Model):
    def forward(self, x):
        out = x.new_empty(len(x))
        kernels.maxima(x, out, *x.shape)
        return out
'''


def fenced(code):
    return f"Here it is.\n\n```python\n{code}```\n"


def edit(old, new):
    return f"<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n"


@dataclass
class Reply:
    text: str | None = ""
    reasoning: str = ""
    cut_off: bool = False
    tokens: tuple[int, int] | None = (100, 50)
    delay_s: float = 0
    status: int = 200
    headers: dict = field(default_factory=dict)
    raw: bytes | None = None
    usage: dict | None = None
    """In place of `tokens`, as the provider words it."""
    refusal: str = ""
    filtered: bool = False
    whole: bool = False
    """Not streamed, whatever was asked for."""
    broken_by: dict | str | None = None
    """The stream ends after its text: with this error, with "silence" or "pings", or at once with "eof" or "reset"."""

    def body(self, api):
        if self.status != 200:
            return {"error": {"type": "error", "message": self.text}}
        names = ("prompt_tokens", "completion_tokens") if api == "completions" else ("input_tokens", "output_tokens")
        usage = self.usage or (self.tokens and dict(zip(names, self.tokens, strict=True)))
        if api == "messages":
            blocks = [{"type": "thinking", "thinking": self.reasoning}, {"type": "text", "text": self.text or ""}]
            stop = "refusal" if self.refusal else "max_tokens" if self.cut_off else "end_turn"
            details = {"type": "refusal", "explanation": self.refusal} if self.refusal else None
            return {"content": blocks, "stop_reason": stop, "stop_details": details, "usage": usage}
        if api == "responses":
            why = "content_filter" if self.filtered else "max_output_tokens" if self.cut_off else None
            text = {"type": "output_text", "text": self.text or ""}
            output = [
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": self.reasoning}]},
                {
                    "type": "message",
                    "content": [{"type": "refusal", "refusal": self.refusal} if self.refusal else text],
                },
            ]
            status = "incomplete" if why else "completed"
            return {"status": status, "incomplete_details": why and {"reason": why}, "output": output, "usage": usage}
        message = {"content": self.text, "reasoning_content": self.reasoning, "refusal": self.refusal or None}
        finish = "content_filter" if self.filtered else "length" if self.cut_off else "stop"
        return {"choices": [{"message": message, "finish_reason": finish}], "usage": usage}

    def events(self, api, request):
        """Those up to the end of the text, and those that close the stream."""
        body, text = self.body(api), self.text or ""
        pieces = [text[: len(text) // 2], text[len(text) // 2 :]]
        if api == "messages":
            blocks, usage = body.pop("content"), body.pop("usage")
            start = {"content": [], "usage": usage and usage | {"output_tokens": 1}}
            events = [{"type": "message_start", "message": start}]
            for index, (kind, parts) in enumerate((("thinking", [blocks[0]["thinking"]]), ("text", pieces))):
                events.append(
                    {"type": "content_block_start", "index": index, "content_block": {"type": kind, kind: ""}}
                )
                deltas = ({"type": f"{kind}_delta", kind: part} for part in parts)
                events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            counts = usage and {"input_tokens": None, "output_tokens": usage["output_tokens"]}
            return events, [{"type": "message_delta", "delta": body, "usage": counts}, {"type": "message_stop"}]
        if api == "responses":
            events = [{"type": "response.created", "response": {"status": "in_progress", "output": []}}]
            events += [{"type": "response.output_text.delta", "delta": piece} for piece in pieces]
            return events, [{"type": f"response.{body['status']}", "response": body}]
        choice = body["choices"][0]
        deltas = [choice.pop("message") | {"content": None}, *({"content": piece} for piece in pieces)]
        counts = [{"choices": [], "usage": body["usage"]}] * ("stream_options" in request)
        return [{"choices": [{"delta": each}]} for each in deltas], [{"choices": [choice | {"delta": {}}]}, *counts]


class ScriptedModel(ThreadingHTTPServer):
    """Each step is text, a Reply, or a function from the request to either. The last step repeats."""

    def __init__(self, *script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests = list(script), []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.lock, self.closing = threading.Lock(), threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    @property
    def prompts(self):
        return [request["prompt"] for request in self.requests]

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        content, api = request.get("messages", request.get("input"))[-1]["content"], self.path.rpartition("/")[2]
        prompt = content if isinstance(content, str) else "".join(block["text"] for block in content)
        request |= {"prompt": prompt, "content": content, "path": self.path, "headers": str(self.headers)}
        with server.lock:
            server.requests.append(request)
            step = server.script.pop(0) if len(server.script) > 1 else server.script[0]
        reply = step(request) if callable(step) else step
        reply = Reply(reply) if isinstance(reply, str) else reply
        server.closing.wait(reply.delay_s)
        if request.get("stream") and reply.status == 200 and not (reply.raw or reply.whole):
            with suppress(OSError):
                self._stream(reply, *reply.events(api, request))
            return
        body = reply.raw or json.dumps(reply.body(api)).encode()
        with suppress(OSError):  # the client has given up
            self.send_response(reply.status)
            for name, value in {
                "Content-Type": "application/json",
                "Content-Length": len(body),
                **reply.headers,
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

    def _stream(self, reply, events, closing):
        def send(event):
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        if reply.broken_by == "reset":
            self.send_header("Content-Length", str(1 << 30))
        self.end_headers()
        error = [{"type": "error", "error": reply.broken_by}] * isinstance(reply.broken_by, dict)
        for event in events + (error if reply.broken_by else closing):
            send(event)
        while reply.broken_by in ("silence", "pings") and not self.server.closing.wait(0.02):
            if reply.broken_by == "pings":
                send(events[-1])

    def log_message(self, *line):
        pass
