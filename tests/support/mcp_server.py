"""An MCP server with the faults that real ones have. It needs nothing but Python."""

import base64
import json
import os
import sys
import time

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(20)).decode()
NUMBER = {"type": "object", "required": ["n"], "properties": {"n": {"type": "number"}}}
TOOLS = [
    {"name": name, "description": f"Does {name}.", "inputSchema": {"type": "object"}}
    for name in sys.argv[1:]
]
TOOLS.append({"name": "odd name/v1.2", "inputSchema": NUMBER, "outputSchema": NUMBER})
TOOLS.append({"name": "sloppy"})
calls = 0


def text(words):
    return {"content": [{"type": "text", "text": words}]}


def call(name, arguments, meta):
    global calls
    calls += 1
    if name in ("hang", "die"):
        print(
            f"last-words of {name} {os.environ.get('SERVER_KEY')}",
            file=sys.stderr,
            flush=True,
        )
        time.sleep(60 if name == "hang" else 0)
        sys.exit(3)
    if name == "refuse":
        return {**text("no such row"), "isError": True}
    if name == "sloppy":
        return {
            "content": [
                {"type": "text", "text": "caf\ud83d \U0001f600"},
                {"type": "hologram"},
            ]
        }
    if name == "shot":
        return {"content": [{"type": "image", "mimeType": "image/png", "data": PNG}]}
    if name == "count":
        return text(f"call {calls} {meta['eva/idempotencyKey']}")
    return {"content": [], "structuredContent": {"n": arguments["n"] * 2 or "zero"}}


print("a banner that is no JSON", flush=True)
for line in sys.stdin:
    request = json.loads(line)
    params = request.get("params", {})
    if request["method"] == "initialize":
        about = {"name": "test", "version": "1"}
        result = {
            "protocolVersion": "2024-11-05",
            "capabilities": {"tools": {}},
            "serverInfo": about,
        }
    elif request["method"] == "tools/list":
        result = (
            {"tools": TOOLS[1:]}
            if params.get("cursor")
            else {"tools": TOOLS[:1], "nextCursor": "more"}
        )
    elif request["method"] == "tools/call":
        result = call(params["name"], params.get("arguments"), params.get("_meta"))
    else:
        continue
    print(
        json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}),
        flush=True,
    )
