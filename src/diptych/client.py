"""`Client`: runs requests on a `diptych serve`, and returns the events and the results that an `Engine` would.

It imports torch only for requests with tensors, so a command that uses a server starts at once. It is built on
`http.client`, whose socket another thread can shut down. That ends a blocked read, and the server then cancels.
"""

import base64
import contextlib
import dataclasses
import hashlib
import http.client
import io
import json
import logging
import os
import socket
import threading
import urllib.parse
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from diptych.errors import DiptychError, InputError, NotFiniteError, OutOfMemoryError, UnavailableError, explained
from diptych.family import Family, families
from diptych.request import Request, Tag, fields_tagged, with_images
from diptych.result import Event, Preview, Progress, Provenance, Result, TextDelta
from diptych.utils.checksums import checksum
from diptych.utils.images import MAX_PIXELS, ImageSource, check_header
from diptych.utils.records import map_files, map_values

log = logging.getLogger("diptych")

Json = dict[str, Any]
Load = Callable[[Request], Request]

API_KEY_VARIABLE = "DIPTYCH_API_KEY"

_GENERATIONS = "/v1/images/generations"  # it takes every request field, also input images and output="text"
_CONNECT_SECONDS = 10
_SILENCE_SECONDS = 600  # a stream has a comment every 10 s, but a server may first have to wake up or to hash its files
_BUSY_SECONDS = 2
_ERRORS: Mapping[str, type[DiptychError]] = {
    **dict.fromkeys(("invalid_value", "limit_exceeded", "model_not_found"), InputError),
    "out_of_memory": OutOfMemoryError,
    "not_finite": NotFiniteError,
    "unavailable": UnavailableError,
}


class UnreachableError(UnavailableError):
    """No connection to the server can be made."""


class Client:
    """The connection to one server. Any number of threads may send it requests at once.

    `model` is a name that the server must have. No redirect is followed, so `api_key` goes to `url` alone.
    """

    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        self._address = _parse_url(url)
        self.url = self._address.geturl()
        self._model = model
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise InputError("The API key has a line break or a character that is not ASCII; copy it again.")
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._calls = weakref.WeakSet[_Call]()
        self._lock = threading.Lock()
        self._closed = False
        self._card: Json | None = None
        self._has_waited = False

    @property
    def card(self) -> Json:
        """The model's entry in /v1/models. It is fetched once."""
        if self._card is None:
            match self._call().json("/v1/models"):
                case {"data": [{"owned_by": "diptych", "max_concurrency": int()}, *_] as cards}:
                    names = [card["id"] for card in cards if card["parent"] is None]
                case _:
                    raise DiptychError(f"{self.url} is no Diptych server of this release. Run `diptych serve` there.")
            if self._model not in (None, *names):
                raise InputError(f"The server at {self.url} has the model {names[0]!r}, not {self._model!r}.")
            self._card = cards[0]
        return self._card

    @property
    def family(self) -> Family:
        if (name := self.card["family"]) not in families():
            raise DiptychError(f"The server's model is of the family {name}, which is not installed here.")
        return families()[name]

    def wait_until_started(self) -> None:
        """Wait for as long as the server says that it loads or warms up."""
        call, is_first = self._call(), True
        while (status := call.json("/health", accept=503).get("status")) in ("loading", "warming up"):
            if is_first:
                log.info("The server at %s is %s; waiting for it.", self.url, status)
            is_first = False
            call.pause(_BUSY_SECONDS)

    def stream(self, request: Request, load: Load | None = None) -> "RemoteStream":
        """Return a request's events. It is sent at the first iteration, and again while the server's queue is full.

        If the request names files where the model takes tensors, `load` reads them. Log-probabilities are only in
        the result.
        """
        upload, call = _Upload(request, load), self._call()
        return RemoteStream(call, _events(call.chunks(upload.body | {"stream": True}), upload))

    def identity(self, request: Request, load: Load | None = None) -> Json:
        """Return all that would decide the request's result on this server. Nothing is generated."""
        upload = _Upload(request, load)
        provenance = upload.provenance(self._call().json(_GENERATIONS, upload.body | {"dry_run": True})["provenance"])
        return {**provenance.request, **provenance.engine()}

    def close(self) -> None:
        """Cancel the unfinished requests, and any later ones."""
        with self._lock:
            self._closed = True
            for call in self._calls:
                call.cancel()

    def _call(self) -> "_Call":
        call = _Call(self._address, self._headers, self._report_waiting)
        with self._lock:
            self._calls.add(call)
            if self._closed:
                call.cancel()
        return call

    def _report_waiting(self, reason: DiptychError) -> None:
        if not self._has_waited:
            self._has_waited = True
            log.info("Waiting for room on the server. %s", reason)


class RemoteStream(Iterator[Event], contextlib.AbstractContextManager["RemoteStream"]):
    """Yields a request's events and, last, its result. Closing or dropping it cancels the request."""

    def __init__(self, call: "_Call", events: Iterator[Event]) -> None:
        self._call, self._events = call, events

    def __next__(self) -> Event:
        with contextlib.suppress(_CancelledError), explained("reading the server's reply"):
            self._call.pause(0)
            if (event := next(self._events, None)) is not None:
                return event
        raise StopIteration

    def close(self) -> None:
        """Cancel the request, from any thread."""
        self._call.cancel()

    def __exit__(self, *exception: object) -> None:
        self.close()


def _parse_url(url: str) -> urllib.parse.SplitResult:
    """Return the server's address, without the /v1 that OpenAI's clients want."""
    url = url.strip()
    with contextlib.suppress(ValueError):
        address = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
        if "@" in address.netloc or address.query:  # either may be a secret, so the message leaves the URL out
            raise InputError(f"The server's URL should have no user, password or query. Set {API_KEY_VARIABLE}.")
        is_plain = url.isascii() and url.isprintable() and " " not in url
        if address.scheme in ("http", "https") and address.hostname and address.port != 0 and is_plain:
            return address._replace(path=address.path.rstrip("/").removesuffix("/v1"), fragment="")
    raise InputError(f"The server's URL is {url!r}, but it should look like http://127.0.0.1:8000.")


class _CancelledError(DiptychError):
    """A call was cancelled on this side."""


class _Call:
    """One exchange with the server, which any thread may cancel."""

    def __init__(
        self, address: urllib.parse.SplitResult, headers: Mapping[str, str], on_wait: Callable[[DiptychError], None]
    ) -> None:
        self._address, self._headers, self._on_wait = address, headers, on_wait
        self._url = address.geturl()
        self._cancelled = threading.Event()
        self._socket: socket.socket | None = None

    def cancel(self) -> None:
        self._cancelled.set()
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def pause(self, seconds: float) -> None:
        """Wait, and raise an error if the call is cancelled by then."""
        if self._cancelled.wait(seconds):
            raise _CancelledError("The request was cancelled.")

    def json(self, route: str, body: Json | None = None, accept: int = 200) -> Json:
        """Return a route's reply. Its status may be 200 or `accept`."""
        with self._response(route, body, accept) as response:
            return _json_object(response.read())

    def chunks(self, body: Json) -> Iterator[Json]:
        """Yield the server-sent events of a generation."""
        with self._response(_GENERATIONS, body) as response:
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: ") and line.endswith(b"\n"):
                    yield json.loads(line.removeprefix(b"data: "))
            raise ConnectionError("the reply broke off")

    @contextlib.contextmanager
    def _response(self, route: str, body: Json | None, accept: int = 200) -> Iterator[http.client.HTTPResponse]:
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        while True:
            with self._connection() as connection:
                # A server that refuses an upload stops reading it, and its reply says why.
                with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                    connection.request(method, self._address.path + route, data, dict(self._headers))
                with connection.getresponse() as response:
                    if response.status in (200, accept):
                        yield response
                        return
                    error = self._error_of(response)
            if response.status != http.HTTPStatus.TOO_MANY_REQUESTS:
                raise error
            self._on_wait(error)
            seconds = response.headers.get("Retry-After", "")
            self.pause(max(int(seconds), 1) if seconds.isdecimal() else _BUSY_SECONDS)

    @contextlib.contextmanager
    def _connection(self) -> Iterator[http.client.HTTPConnection]:
        kind = http.client.HTTPSConnection if self._address.scheme == "https" else http.client.HTTPConnection
        with contextlib.closing(kind(self._address.netloc, timeout=_CONNECT_SECONDS)) as connection:
            try:
                connection.connect()
            except (OSError, UnicodeError) as error:
                raise UnreachableError(
                    f"The server at {self._url} cannot be reached ({_reason(error)}). Check the URL, and that "
                    "`diptych serve` runs there."
                ) from None
            connection.sock.settimeout(_SILENCE_SECONDS)
            self._socket = connection.sock
            self.pause(0)
            try:
                yield connection
            except (OSError, http.client.HTTPException) as error:
                self.pause(0)
                raise UnavailableError(
                    f"The connection to the server at {self._url} was lost ({_reason(error)}). It may have stopped."
                ) from None

    def _error_of(self, response: http.client.HTTPResponse) -> DiptychError:
        if response.status == http.HTTPStatus.UNAUTHORIZED:
            problem = "does not accept the API key" if "Authorization" in self._headers else "needs an API key"
            return DiptychError(f"The server at {self._url} {problem}. Set {API_KEY_VARIABLE} to one of its keys.")
        if (error := _error_in(_json_object(response.read()))) and response.status != http.HTTPStatus.NOT_FOUND:
            return error
        answer = f"{self._url} answers {response.status} {response.reason}"
        if response.status in (429, 502, 503, 504):  # from a proxy
            return UnavailableError(f"{answer}. The server behind it may be busy, or have stopped.")
        return DiptychError(f"{answer}. Check that this is the URL of a `diptych serve`.")


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _json_object(data: bytes) -> Json:
    """Return the JSON object in a reply, or an empty one if it holds anything else."""
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(data), dict):
            return value
    return {}


def _error_in(reply: Json) -> DiptychError | None:
    match reply:
        case {"error": {"message": str(message), "code": str(code)}}:
            return _ERRORS.get(code, DiptychError)(message)
    return None


class _Upload:
    """A request as the body of a POST. The server gets the content of each file, and never its name."""

    def __init__(self, request: Request, load: Load | None) -> None:
        self._names: dict[str, str] = {}  # of the image files, by their checksum
        self._paths: list[str] = []
        self._tensor_files: Json = {}  # their entries in the identity
        with explained("preparing the request"):
            fields = with_images(dict(load(request) if load else request), self._image)
            fields = {name: fields[name] for name in request.model_fields_set if fields[name] is not None}
            for name in fields.keys() & fields_tagged(Tag.IMAGE):
                fields[name] = self._image(fields[name], f"The {name.replace('_', ' ')}")
            for name in fields.keys() & fields_tagged(Tag.TENSOR):
                fields[name] = _pack(fields[name])
                if isinstance(file := getattr(request, name), os.PathLike):
                    self._note_tensor_file(name, file)
        self.body: Json = map_values(fields, lambda value: isinstance(value, os.PathLike), os.fspath)
        self.body["return_provenance"] = True

    def _image(self, source: ImageSource, label: str = "An image") -> str:
        if isinstance(source, Image.Image):
            data = _lossless_file(source)
        elif isinstance(source, bytes | bytearray):
            data = bytes(source)
        else:
            check_header(source, label, MAX_PIXELS)
            path = Path(source).expanduser()
            data = path.read_bytes()
            checksum(path)  # this notes where the file is, so that `--repaint` finds it
            self._names[hashlib.sha256(data).hexdigest()] = path.name
            self._paths.append(os.path.abspath(path))
        return f"data:image/png;base64,{base64.b64encode(data).decode()}"  # the server goes by the content

    def _note_tensor_file(self, name: str, file: os.PathLike[str]) -> None:
        path = Path(file).expanduser()
        self._paths.append(os.path.abspath(path))
        self._tensor_files[name] = {"name": path.name, "sha256": checksum(path)}
        if (index := getattr(file, "index", None)) is not None:
            self._tensor_files[f"{name}_index"] = index

    def provenance(self, served: Json) -> Provenance:
        """Return the server's account of the request, with the names of the files that were sent."""

        def named(file: Json) -> Json:
            return file | {"name": file["name"] or self._names.get(file["sha256"])}

        request = map_files(served["request"], named) | self._tensor_files
        inputs = {name: request.get(name, value) for name, value in served["inputs"].items()}
        own = {"request": request, "inputs": inputs, "engine": served["engine"].copy, "files": self._paths}
        return Provenance(**served | own)


def _lossless_file(image: Image.Image) -> bytes:
    """Return a file with an image's very pixels, its color profile and its orientation."""
    kind = "PNG" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else "TIFF"
    image.save(file := io.BytesIO(), kind, compress_level=1, exif=image.info.get("exif", b""))
    return file.getvalue()


def _pack(value: Any) -> Any:
    """Return a tensor field as the server takes it: floats as float32 in base64, and all else as lists."""
    if isinstance(value, list | tuple) and len(value) == 1 and hasattr(value[0], "detach"):
        value = value[0]  # as diffusers wraps embeddings
    if hasattr(value, "detach"):
        value = (value.float() if value.is_floating_point() else value).detach().cpu().numpy()
    if getattr(value, "ndim", 0) and value.dtype.kind == "f":
        values = base64.b64encode(value.astype("<f4").tobytes()).decode()
        return {"shape": list(value.shape), "dtype": "float32", "b64": values}
    return map_values(value, lambda item: hasattr(item, "tolist"), lambda item: item.tolist())


def _is_packed(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"shape", "dtype", "b64"}


def _unpack(packed: Json) -> Any:
    import torch

    values = bytearray(base64.b64decode(packed["b64"]))
    return torch.frombuffer(values, dtype=torch.float32).reshape(packed["shape"])


def _decode_image(text: str) -> Image.Image:
    image = Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]).copy()
    image.info.clear()
    return image


def _events(chunks: Iterator[Json], upload: _Upload) -> Iterator[Event]:
    """Turn a reply's chunks into events. The result has a chunk for each image, or one for an answer."""
    completed = []
    for chunk in chunks:
        if error := _error_in(chunk):
            raise error
        match chunk["type"]:
            case "ar_delta":
                yield TextDelta(chunk["delta"])
            case "progress":
                yield Progress(chunk["step"], chunk["total"])
            case "image_generation.partial_image":
                yield Preview(_decode_image(chunk["b64_json"]), chunk["index"], chunk["partial_image_index"])
            case "image_generation.completed":
                completed.append(chunk)
    reply = completed[0]  # the first, since each states the seed of its own image
    fields = {field.name: reply.get(field.name) for field in dataclasses.fields(Result)}
    fields = map_values(fields, _is_packed, _unpack)
    fields["images"] = [_decode_image(chunk["b64_json"]) for chunk in completed if "b64_json" in chunk]
    if fields["top_logprobs"]:  # JSON's keys are strings
        fields["top_logprobs"] = [{int(key): top[key] for key in top} for top in fields["top_logprobs"]]
    yield Result(**fields | {"_provenance": upload.provenance(reply["provenance"])})
