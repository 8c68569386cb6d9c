"""A loopback mock of OpenAI's Chat Completions and Responses APIs, and of a shop that tools call.

The user's message is the script: JSON with the tool calls of each turn. After the last turn the model
answers with the tools' results. Ids and times are new on every request, as a real model's are.
"""

import json
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def script(*turns):
    return json.dumps(turns)


class ModelApi(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.requests = []  # the script and the turn of each
        self.calls = []  # to the shop
        self.statuses = []  # for the next requests
        self.may_finish = threading.Event()  # a stream stops halfway until it is set
        self.may_finish.set()

    @property
    def turns(self):
        return [turn for _, turn in self.requests]

    def handle_error(self, request, client_address):
        """Clients are killed in the middle of a request."""


def new_id(prefix):
    return f"{prefix}_{uuid.uuid4().hex}"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/shop":
            self.server.calls.append(body)
            return self.send(200, {})
        if self.server.statuses and (status := self.server.statuses.pop(0)) != 200:
            return self.send(status, {"error": {"message": "overloaded"}})
        chat = self.path.endswith("/chat/completions")
        calls, words = self.reply_to(body["messages" if chat else "input"])
        whole, events = (as_chat if chat else as_response)(calls, words)
        return self.stream(events) if body.get("stream") else self.send(200, whole)

    def reply_to(self, items):
        start = max(at for at, item in enumerate(items) if item.get("role") == "user")
        results = [
            item.get("output", item.get("content"))
            for item in items[start:]
            if item.get("role") == "tool" or item.get("type") == "function_call_output"
        ]
        text = items[start]["content"]
        turns, turn, answered = json.loads(text), 0, len(results)
        while turn < len(turns) and answered > 0:
            answered -= len(turns[turn])
            turn += 1
        self.server.requests.append((text, turn))
        if turn < len(turns):
            return [(new_id("call"), name, json.dumps(args)) for name, args in turns[turn]], []
        return [], ["Done: ", " | ".join(r if isinstance(r, str) else r[0]["text"] for r in results)]

    def send(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def stream(self, events):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for event in events:
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
            if "Done: " in (
                event.get("delta"),
                event.get("choices", [{}])[0].get("delta", {}).get("content"),
            ):
                assert self.server.may_finish.wait(10)


def as_chat(calls, words):
    head = {"id": new_id("chat"), "created": int(time.time()), "model": "mock"}
    usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
    tools = [
        {"index": at, "id": id, "type": "function", "function": {"name": name, "arguments": args}}
        for at, (id, name, args) in enumerate(calls)
    ]
    finish = "tool_calls" if calls else "stop"
    message = {"role": "assistant", "content": "".join(words) or None, "tool_calls": tools or None}
    choice = {"index": 0, "message": message, "finish_reason": finish}
    deltas = [{"tool_calls": [tool]} for tool in tools] + [{"content": word} for word in words]
    chunk = head | {"object": "chat.completion.chunk"}
    chunks = [chunk | {"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    chunks.append(chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}], "usage": usage})
    return head | {"object": "chat.completion", "choices": [choice], "usage": usage}, chunks


def as_response(calls, words):
    output = [
        {"type": "function_call", "id": new_id("fc"), "call_id": id, "name": name, "arguments": args}
        for id, name, args in calls
    ]
    if words:
        content = [{"type": "output_text", "text": "".join(words), "annotations": []}]
        output.append({"type": "message", "id": new_id("msg"), "role": "assistant", "content": content})
    output = [item | {"status": "completed"} for item in output]
    usage = {
        "input_tokens": 7,
        "output_tokens": 3,
        "total_tokens": 10,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    head = {"id": new_id("resp"), "object": "response", "created_at": time.time(), "model": "mock"}
    whole = head | {"status": "completed", "output": output, "usage": usage}
    events = [{"type": "response.created", "response": head | {"status": "in_progress", "output": []}}]
    for at, item in enumerate(output):
        events.append({"type": "response.output_item.added", "output_index": at, "item": item})
        where = {"item_id": item["id"], "output_index": at, "content_index": 0}
        events += [{"type": "response.output_text.delta", "delta": word, **where} for word in words]
        events.append({"type": "response.output_item.done", "output_index": at, "item": item})
    events.append({"type": "response.completed", "response": whole})
    return whole, [event | {"sequence_number": at} for at, event in enumerate(events)]
