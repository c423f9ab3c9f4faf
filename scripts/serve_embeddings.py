"""Serve all-MiniLM-L6-v2 on loopback, with an endpoint for embeddings in OpenAI's format."""

import argparse
import dbm.dumb
import hashlib
import json
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, Truncation

# The ONNX export of sentence-transformers/all-MiniLM-L6-v2.
MODEL = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256


class Embedder:
    """Keeps its vectors on disk, as a manual takes minutes on a small machine."""

    def __init__(self, cache: str) -> None:
        self.tokenizer = Tokenizer.from_file(
            hf_hub_download(MODEL, "tokenizer.json")
        ).compile()
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(
            hf_hub_download(MODEL, "onnx/model.onnx"), options
        )
        self.cache = dbm.dumb.open(cache, "c")  # noqa: SIM115

    def embed(self, text: str) -> list[float]:
        key = hashlib.sha256(text.encode()).hexdigest()
        if key not in self.cache:
            encoded = self.tokenizer.encode(
                text, padding=None, truncation=Truncation(MOST_TOKENS)
            )
            ids = np.array([encoded.ids], dtype=np.int64)
            inputs = {
                "input_ids": ids,
                "attention_mask": np.ones_like(ids),
                "token_type_ids": np.zeros_like(ids),
            }
            self.cache[key] = (
                self.session.run(None, inputs)[0][0]
                .mean(axis=0)
                .astype(np.float32)
                .tobytes()
            )
        return [
            float(number) for number in np.frombuffer(self.cache[key], dtype=np.float32)
        ]


def serve(port: int, embedder: Embedder) -> None:
    class Handler(BaseHTTPRequestHandler):
        def answer(self, body: object) -> None:
            encoded = json.dumps(body).encode()
            self.send_response(200)
            self.send_header("content-length", str(len(encoded)))
            self.end_headers()
            self.wfile.write(encoded)

        def do_GET(self) -> None:
            self.answer({"model": MODEL})

        def do_POST(self) -> None:
            texts = json.loads(self.rfile.read(int(self.headers["content-length"])))[
                "input"
            ]
            self.answer(
                {
                    "data": [
                        {"index": at, "embedding": embedder.embed(text)}
                        for at, text in enumerate(texts)
                    ]
                }
            )

    HTTPServer(("127.0.0.1", port), Handler).serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("cache", help="where the vectors are kept")
    arguments = parser.parse_args()
    serve(arguments.port, Embedder(arguments.cache))


if __name__ == "__main__":
    main()
