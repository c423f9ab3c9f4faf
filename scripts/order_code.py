#!/usr/bin/env python3
"""Write hot-code.ld, which makes the linker put the code of an ordinary task in one place,
and after it that of `eva reflect`.

The kernel maps a binary in blocks of 64 KB or more. Spread among the rest, the tenth of
the code that a task runs would make it map nearly all of it, in every process.

Usage, as root on x86-64 Linux:
    cargo rustc --release --bin eva -- -C strip=none
    scripts/order_code.py target/release/eva > hot-code.ld

It runs tasks with a breakpoint on each function, and lists the functions that are reached.
A stale list costs only speed.
"""

import ctypes
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

TRACEME, PEEKUSER, POKEUSER, CONT, SETOPTIONS = 0, 3, 6, 7, 0x4200
FOLLOW_ALL = 0x1E  # forks, vforks, clones and execs
EXEC_EVENT = 4
RIP = 16 * 8
WALL = 0x40000000

TRIGGER = """
WATCH, TOPICS, INTERVAL, ONCE = "f*", "/a/*", "1h", true
function check(event) return event.path end
"""

libc = ctypes.CDLL(None)
libc.ptrace.restype = ctypes.c_long
libc.ptrace.argtypes = [ctypes.c_long] * 4


class Model(BaseHTTPRequestHandler):
    """Asks for one command, and then answers."""

    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        answered = b'"tool"' in self.rfile.read(int(self.headers["content-length"]))
        function = {"name": "shell", "arguments": '{"command": "sleep 0.1; echo a"}'}
        call = {"index": 0, "id": "a", "function": function}
        delta = {"content": "ok"} if answered else {"tool_calls": [call]}
        usage = {"prompt_tokens": 900, "completion_tokens": 9}
        event = {"choices": [{"delta": delta, "finish_reason": "stop"}], "usage": usage}
        body = f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n".encode()
        self.send_response(200)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body))


def functions(binary: Path) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    listing = subprocess.check_output(["readelf", "-sW", binary], text=True)
    for fields in map(str.split, listing.splitlines()):
        if len(fields) == 8 and fields[3] == "FUNC" and fields[6] != "UND":
            found.setdefault(int(fields[1], 16), []).append(fields[7])
    return found


def reached(command: list[str], env: dict[str, str], starts: list[int]) -> set[int]:
    """The addresses among `starts` that the command, or any copy of it, executes."""
    hit: set[int] = set()
    original: dict[int, bytes] = {}
    if (first := os.fork()) == 0:
        libc.ptrace(TRACEME, 0, 0, 0)
        os.dup2(2, 1)
        os.execve(command[0], command, env)
    os.waitpid(first, 0)
    libc.ptrace(SETOPTIONS, first, 0, FOLLOW_ALL)
    pid, status = first, EXEC_EVENT << 16 | signal.SIGTRAP << 8 | 0x7F
    while pid != first or os.WIFSTOPPED(status):
        if os.WIFSTOPPED(status):
            received = os.WSTOPSIG(status)
            with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
                at = libc.ptrace(PEEKUSER, pid, RIP, 0) - 1
                if status >> 16 == EXEC_EVENT:
                    ours = os.path.samefile(f"/proc/{pid}/exe", command[0])
                    for start in starts if ours else []:
                        original[start] = os.pread(memory.fileno(), 1, start)
                        os.pwrite(memory.fileno(), b"\xcc", start)
                elif received == signal.SIGTRAP and at in original:
                    hit.add(at)
                    os.pwrite(memory.fileno(), original[at], at)
                    libc.ptrace(POKEUSER, pid, RIP, at)
            own = received in (signal.SIGTRAP, signal.SIGSTOP)
            libc.ptrace(CONT, pid, 0, 0 if own else received)
        pid, status = os.waitpid(-1, WALL)
    if status != 0:
        sys.exit(f"{command} failed")
    return hit


def main() -> None:
    binary = Path(sys.argv[1]).resolve()
    names = functions(binary)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as scratch:
        files = {
            "task/input.txt": "Go.",
            "home/config.toml": '[models."openai-chat/m"]\ncontext_tokens = 99999',
            "home/policies/p.toml": '[files]\nread = ["/a"]\n[budget]\nsteps = 9',
            "home/reflect/a.lua": TRIGGER,
            "work/file": "",
        }
        for name, text in files.items():
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).write_text(text)
        os.chdir(Path(scratch, "work"))
        env = {
            "PATH": os.environ["PATH"],
            "HOME": f"{scratch}/user",
            "EVA_HOME": f"{scratch}/home",
            "EVA_MODEL": "openai-chat/m",
            "OPENAI_API_KEY": "made-up-for-this-script",
            "OPENAI_BASE_URL": f"http://127.0.0.1:{server.server_port}/v1",
        }
        task = [str(binary), "--task-dir", "../task", "--policy", "p"]
        reflect = [str(binary), "reflect", "../home/reflect/a.lua"]
        hits = [reached(command, env, list(names)) for command in (task, reflect)]
    groups = [
        sorted({name.split(".llvm.")[0] for at in hit for name in names[at]})
        for hit in (hits[0], hits[1] - hits[0])
    ]
    print("/* Written by scripts/order_code.py. */")
    print("SECTIONS { .text.hot : { *(.text.startup .text.startup.*")
    for symbols in groups:
        for symbol in symbols:
            short = symbol if len(symbol) < 40 else f"{symbol[:16]}*{symbol[-17:]}"
            print(f".text*.{short}*")
        print(") *(")
    # Another compiler or version of a crate changes the hashes. Then the names alone
    # serve, less well, as they take every instance of a generic function.
    for stem in sorted({re.sub(r"17h\w{16}E$", "", s)[:64] for s in groups[0]}):
        if not stem.startswith("_R") and "drop_in_place" not in stem:
            print(f".text.{stem}*")
    print(") } } INSERT BEFORE .text;")


if __name__ == "__main__":
    main()
