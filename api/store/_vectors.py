"""Ranking by meaning: texts become unit vectors, and their dot product is the score."""

import asyncio
import inspect
import json
import math
import struct
from collections.abc import Mapping, Sequence
from importlib import import_module
from operator import mul
from typing import Any

from foldline.kernel.errors import InvalidArgument

Vector = bytes
"""Little-endian 32-bit floats, scaled to length one."""


def text_to_embed(part: Any) -> str:
    return (
        json.dumps(part, sort_keys=True, ensure_ascii=False) if isinstance(part, list | dict) else str(part)
    )


def floats(vector: Vector) -> tuple[float, ...]:
    return struct.unpack(f"<{len(vector) // 4}f", vector)


def similarity(query: Sequence[float], vector: Vector) -> float:
    if len(vector) != 4 * len(query):
        raise InvalidArgument(
            f"an item was embedded with {len(vector) // 4} dimensions and the query with {len(query)}: "
            "put the items again after changing the model"
        )
    return float(sum(map(mul, query, floats(vector))))


class Embedder:
    """Calls a LangChain `Embeddings`, or a function from a list of texts to their vectors."""

    def __init__(self, model: Any, dims: int | None) -> None:
        if isinstance(model, str):
            try:
                model = import_module("langchain.embeddings").init_embeddings(model)
            except ImportError as error:
                raise InvalidArgument(
                    f"embed={model!r} needs langchain and the provider's package: install them ({error})"
                ) from error
        self._is_function = not hasattr(model, "embed_documents")
        if self._is_function and not callable(model):
            raise InvalidArgument(f"embed is an Embeddings or a function, not a {type(model).__name__}")
        self._model, self._dims = model, dims

    def embed(self, texts: Sequence[str], *, queries: bool = False) -> Mapping[str, Vector]:
        vectors = self._call(texts, queries) if texts else []
        if inspect.iscoroutine(vectors):
            vectors.close()
            raise InvalidArgument("this store's embed function is async: call aput, asearch or abatch")
        return self._pack(texts, vectors)

    async def aembed(self, texts: Sequence[str], *, queries: bool = False) -> Mapping[str, Vector]:
        vectors: Any
        if not texts:
            vectors = []
        elif queries and hasattr(self._model, "aembed_query"):
            vectors = await asyncio.gather(*map(self._model.aembed_query, texts))
        elif not queries and hasattr(self._model, "aembed_documents"):
            vectors = await self._model.aembed_documents(list(texts))
        else:
            vectors = await asyncio.to_thread(self._call, texts, queries)
        return self._pack(texts, await vectors if inspect.isawaitable(vectors) else vectors)

    def _call(self, texts: Sequence[str], queries: bool) -> Any:
        if self._is_function:
            return self._model(list(texts))
        return [*map(self._model.embed_query, texts)] if queries else self._model.embed_documents(list(texts))

    def _pack(self, texts: Sequence[str], vectors: Sequence[Sequence[float]]) -> dict[str, Vector]:
        if len(vectors) != len(texts):
            raise InvalidArgument(f"embed gave {len(vectors)} vectors for {len(texts)} texts")
        packed = {}
        for text, vector in zip(texts, vectors, strict=True):
            if self._dims is not None and len(vector) != self._dims:
                raise InvalidArgument(f"embed gave {len(vector)} dimensions, but dims is {self._dims}")
            length = math.hypot(*vector) or 1.0
            if not math.isfinite(length):
                raise InvalidArgument("embed gave a vector that holds NaN or infinity")
            packed[text] = struct.pack(f"<{len(vector)}f", *(x / length for x in vector))
        return packed
