"""A scripted stand-in for a hosted model API, on loopback.

    with FakeEndpoint(chat(calls=[("add", {"a": 1, "b": 2})]), chat("3")) as api:
        rnowflow("test", "--model", "any", "--api-url", api.url)
    assert api.requests[1].body["messages"][-1]["role"] == "tool"

Each request takes the next step of the script, and the last step repeats. A step is a JSON body, an `Answer`, or
a function from the `Received` request to either.
"""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic


@dataclass
class Received:
    path: str
    headers: object
    body: dict
    time: float


@dataclass
class Answer:
    body: object = ""
    status: int = 200
    headers: dict = field(default_factory=dict)
    delay: float = 0


HANG_UP = Answer(status=0)


def chat(content=None, *, calls=(), finish=None, tokens=10, **fields):
    """Return a Chat Completions body. `calls` are (name, arguments) pairs; string arguments are sent as is."""
    message = {"role": "assistant", "content": content, **fields}
    if calls:
        message["tool_calls"] = [
            {
                "id": f"call_{index}",
                "type": "function",
                "function": {"name": name, "arguments": args if isinstance(args, str) else json.dumps(args)},
            }
            for index, (name, args) in enumerate(calls)
        ]
    choice = {"index": 0, "message": message, "finish_reason": finish or ("tool_calls" if calls else "stop")}
    return {"object": "chat.completion", "choices": [choice], "usage": {"total_tokens": tokens}}


def response(text, **fields):
    """Return a Responses body from a model that reasons first."""
    message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    output = [{"type": "reasoning", "summary": []}, message]
    return {"object": "response", "status": "completed", "error": None, "output": output, **fields}


def error(status, message="failed", *, retry_after=None, **fields):
    headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
    return Answer({"error": {"message": message, **fields}}, status, headers)


class FakeEndpoint(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, *script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script, self.requests = script, []
        self.at_once = self.most_at_once = 0
        self.lock, self.closing = threading.Lock(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def answer(self, request):
        with self.lock:
            step = self.script[min(len(self.requests), len(self.script) - 1)]
            self.requests.append(request)
            self.at_once += 1
            self.most_at_once = max(self.most_at_once, self.at_once)
        step = step(request) if callable(step) else step
        answer = step if isinstance(step, Answer) else Answer(step)
        self.closing.wait(answer.delay)
        with self.lock:
            self.at_once -= 1
        return answer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        answer = self.server.answer(Received(self.path, self.headers, body, monotonic()))
        if answer.status == 0 or self.server.closing.is_set():
            return
        data = (answer.body if isinstance(answer.body, str) else json.dumps(answer.body)).encode()
        self.send_response(answer.status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(data),
            **answer.headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass
